#pragma once

#include <cstdint>
#include <string_view>

#include "support/fail.hpp"

namespace flashjit::detail {

/// `value`, which is refused by `name` unless it is from `least` to `greatest`.
inline int within(std::string_view name, std::int64_t value, int least, int greatest) {
  if (value < least || value > greatest) {
    fail("{} is {}; expected from {} to {}", name, value, least, greatest);
  }
  return static_cast<int>(value);
}

}  // namespace flashjit::detail
