#include "support/log.hpp"

#include <array>
#include <atomic>
#include <cstdio>
#include <memory>
#include <mutex>
#include <optional>
#include <string>

#include "support/environment.hpp"
#include "support/fork.hpp"

namespace flashjit::detail {
namespace {

constexpr std::array<std::string_view, 4> kLevels{"off", "warning", "info", "debug"};

struct Sink {
  std::atomic<LogLevel> level = LogLevel::off;
  std::atomic<bool> is_set = false;
  Mutex mutex;
  std::shared_ptr<const LogCallback> callback;
};

Sink& sink() {
  return once([] { return Sink(); });
}

void print(LogLevel level, std::string_view text) {
  // One write, so that the lines of different threads and processes do not mix.
  const std::string line =
      fmt::format("flashjit: {}: {}\n", kLevels[static_cast<std::size_t>(level)], text);
  std::fwrite(line.data(), 1, line.size(), stderr);
}

std::optional<LogLevel> level_from_environment() {
  const std::string word = environment_word("FLASHJIT_LOG");
  if (word.empty()) return std::nullopt;
  if (word == "0") return LogLevel::off;
  if (word == "1") return LogLevel::info;
  for (std::size_t i = 0; i < kLevels.size(); ++i) {
    if (word == kLevels[i]) return static_cast<LogLevel>(i);
  }
  print(LogLevel::warning,
        fmt::format("FLASHJIT_LOG is '{}'; expected off, warning, info or debug", word));
  return LogLevel::warning;
}

LogLevel chosen_level(LogLevel by_default) {
  const std::optional<LogLevel> requested = once([] { return level_from_environment(); });
  return requested.value_or(sink().is_set ? sink().level.load() : by_default);
}

}  // namespace

bool logs(LogLevel level) { return level <= chosen_level(LogLevel::off); }

void warn_unless_silenced(std::string_view text) {
  if (chosen_level(LogLevel::warning) != LogLevel::off) write_log_line(LogLevel::warning, text);
}

void write_log_line(LogLevel level, std::string_view text) {
  std::unique_lock lock(sink().mutex);
  const std::shared_ptr<const LogCallback> callback = sink().callback;
  lock.unlock();
  if (!callback) return print(level, text);
  try {
    (*callback)(level, std::string(text));
  } catch (const std::exception&) {
    // A failure to log must not fail the work, which may be a destructor's.
  }
}

}  // namespace flashjit::detail

void flashjit::set_log(LogLevel level, LogCallback callback) {
  auto shared = callback ? std::make_shared<const LogCallback>(std::move(callback)) : nullptr;
  const std::lock_guard lock(detail::sink().mutex);
  detail::sink().callback.swap(shared);
  detail::sink().level = level;
  detail::sink().is_set = true;
}
