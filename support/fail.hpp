#pragma once

#include <utility>

#include <fmt/core.h>

#include "flashjit/error.hpp"

namespace flashjit::detail {

/// Throws `Kind` with a formatted message: `fail<PlatformError>("cannot open {}", path)`.
template <class Kind = InvalidArgument, class... Values>
[[noreturn]] void fail(fmt::format_string<Values...> message, Values&&... values) {
  throw Kind(fmt::format(message, std::forward<Values>(values)...));
}

}  // namespace flashjit::detail
