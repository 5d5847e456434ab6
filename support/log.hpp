#pragma once

#include <string_view>
#include <utility>

#include <fmt/core.h>

#include "flashjit/log.hpp"

namespace flashjit::detail {

using flashjit::LogLevel;

bool logs(LogLevel level);
void write_log_line(LogLevel level, std::string_view text);

/// For what a program would have no reason to look for: shown even if it has asked for no log.
void warn_unless_silenced(std::string_view text);

/// Gives one message to the log, if `level` is wanted.
template <class... Values>
void log(LogLevel level, fmt::format_string<Values...> message, Values&&... values) {
  if (logs(level)) write_log_line(level, fmt::format(message, std::forward<Values>(values)...));
}

}  // namespace flashjit::detail
