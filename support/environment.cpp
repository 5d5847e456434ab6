#include "support/environment.hpp"

#include <cstdlib>

#include "support/fail.hpp"
#include "support/text.hpp"

namespace flashjit::detail {

std::string environment(const char* name) {
  const char* value = std::getenv(name);
  return value != nullptr ? value : "";
}

std::string environment_word(const char* name) {
  constexpr const char* kBlanks = " \t\r\n";
  std::string word = environment(name);
  word.erase(word.find_last_not_of(kBlanks) + 1);
  word.erase(0, word.find_first_not_of(kBlanks));
  return lower_case(word);
}

bool environment_flag(const char* name) {
  const std::string word = environment_word(name);
  if (word == "1" || word == "true" || word == "yes" || word == "on") return true;
  if (word.empty() || word == "0" || word == "false" || word == "no" || word == "off") return false;
  fail("{} is '{}'; expected 1 or 0", name, environment(name));
}

}  // namespace flashjit::detail
