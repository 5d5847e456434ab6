#pragma once

#include <cstdint>
#include <string>
#include <string_view>

#include <fmt/core.h>

namespace flashjit::detail {

/// A user's text made fit for a message: in quotes, cut short, with no control characters.
inline std::string in_quotes(std::string_view text) {
  constexpr std::size_t kShown = 48;
  std::string shown = "'";
  for (const char c : text.substr(0, kShown)) {
    const bool printable = c >= ' ' && c <= '~';
    shown += printable ? std::string(1, c) : fmt::format("\\x{:02x}", static_cast<std::uint8_t>(c));
  }
  return shown + (text.size() > kShown ? "...'" : "'");
}

}  // namespace flashjit::detail
