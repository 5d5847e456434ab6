#pragma once

#include <span>
#include <string>
#include <string_view>

namespace flashjit::detail {

/// Changes only ASCII letters, whatever the process's locale.
std::string lower_case(std::string_view text);

/// "a, b or c", if `before_last` is " or ".
std::string listed(std::span<const std::string_view> words, std::string_view before_last);

}  // namespace flashjit::detail
