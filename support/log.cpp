#include "support/log.hpp"

#include <array>
#include <atomic>
#include <cstdio>
#include <memory>
#include <mutex>
#include <optional>
#include <string>

#include "support/environment.hpp"

namespace flashjit::detail {
namespace {

constexpr std::array<std::string_view, 4> kLevels{"off", "warning", "info", "debug"};

struct Sink {
  std::atomic<LogLevel> level = LogLevel::off;
  std::mutex mutex;
  std::shared_ptr<const LogCallback> callback;
};

// Never destroyed, since other threads may still log while the program exits.
Sink& sink() {
  static auto* const instance = new Sink;
  return *instance;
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

}  // namespace

bool logs(LogLevel level) {
  static const std::optional<LogLevel> requested = level_from_environment();
  return level <= requested.value_or(sink().level.load());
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
}
