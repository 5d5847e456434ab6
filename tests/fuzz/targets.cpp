#include "tests/fuzz/targets.hpp"

#include <algorithm>
#include <stdexcept>
#include <string>

#include "flashjit/error.hpp"

namespace flashjit::fuzz {

std::span<const Target> targets() {
  static constexpr Target kTargets[] = {{"expression", expression},   {"variant", variant},
                                        {"manifest", manifest},       {"tuning", tuning},
                                        {"safetensors", safetensors}, {"cache", cache}};
  return kTargets;
}

bool Target::accepts(std::string_view bytes) const {
  try {
    read(bytes);
    return true;
  } catch (const InvalidArgument& refusal) {
    require_readable(refusal.what());
    return false;
  }
}

void require(bool holds, std::string_view claim) {
  if (!holds) throw std::logic_error("it is not true that " + std::string(claim));
}

void require_readable(std::string_view message) {
  constexpr std::size_t kLongest = 2000;
  const auto printable = [](char c) { return c == '\n' || (c >= ' ' && c <= '~'); };
  require(message.size() <= kLongest && std::ranges::all_of(message, printable),
          "this message is short and printable: " + std::string(message));
}

}  // namespace flashjit::fuzz
