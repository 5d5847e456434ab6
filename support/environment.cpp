#include "support/environment.hpp"

#include <cstdlib>

#include "support/fail.hpp"
#include "support/text.hpp"

namespace flashjit::detail {

std::string environment(const char* name) {
  const char* value = std::getenv(name);
  return value != nullptr ? value : "";
}

std::string environment_word(const char* name) { return lower_case(trimmed(environment(name))); }

bool environment_flag(const char* name) {
  const std::string word = environment_word(name);
  if (word == "1" || word == "true" || word == "yes" || word == "on") return true;
  if (word.empty() || word == "0" || word == "false" || word == "no" || word == "off") return false;
  fail("{} is '{}'; expected 1 or 0", name, environment(name));
}

}  // namespace flashjit::detail
