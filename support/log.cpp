#include "support/log.hpp"

#include <array>
#include <cstdio>
#include <string>

#include "support/environment.hpp"

namespace flashjit::detail {
namespace {

constexpr std::array<std::string_view, 4> kLevels{"off", "warning", "info", "debug"};

LogLevel requested_level() {
  const std::string word = environment_word("FLASHJIT_LOG");
  if (word.empty()) return LogLevel::warning;
  if (word == "0") return LogLevel::off;
  if (word == "1") return LogLevel::info;
  for (std::size_t i = 0; i < kLevels.size(); ++i) {
    if (word == kLevels[i]) return static_cast<LogLevel>(i);
  }
  write_log_line(LogLevel::warning,
                 fmt::format("FLASHJIT_LOG is '{}'; expected off, warning, info or debug", word));
  return LogLevel::warning;
}

}  // namespace

bool logs(LogLevel level) {
  static const LogLevel requested = requested_level();
  return level <= requested;
}

void write_log_line(LogLevel level, std::string_view text) {
  // One write, so that the lines of different threads and processes do not mix.
  const std::string line =
      fmt::format("flashjit: {}: {}\n", kLevels[static_cast<std::size_t>(level)], text);
  std::fwrite(line.data(), 1, line.size(), stderr);
}

}  // namespace flashjit::detail
