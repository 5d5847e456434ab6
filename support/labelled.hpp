#pragma once

#include <string>
#include <string_view>

#include <fmt/core.h>

namespace flashjit::detail {

/// A line of a text report, with its end. Further lines of `text` are indented to match.
inline std::string labelled(std::string_view label, std::string_view text) {
  std::string lines;
  for (std::size_t end = 0; end != std::string_view::npos; label = "") {
    end = text.find('\n');
    lines += fmt::format("{:<11} {}\n", label, text.substr(0, end));
    text.remove_prefix(end + 1);
  }
  return lines;
}

}  // namespace flashjit::detail
