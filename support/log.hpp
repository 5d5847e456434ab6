#pragma once

#include <cstdint>
#include <string_view>
#include <utility>

#include <fmt/core.h>

namespace flashjit::detail {

/// FLASHJIT_LOG names the last level that is printed; `warning` by default.
enum class LogLevel : std::uint8_t { off, warning, info, debug };

bool logs(LogLevel level);
void write_log_line(LogLevel level, std::string_view text);

/// Prints one line to the standard error, if FLASHJIT_LOG asks for `level`.
template <class... Values>
void log(LogLevel level, fmt::format_string<Values...> message, Values&&... values) {
  if (logs(level)) write_log_line(level, fmt::format(message, std::forward<Values>(values)...));
}

}  // namespace flashjit::detail
