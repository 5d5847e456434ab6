#pragma once

#include <chrono>
#include <condition_variable>
#include <functional>
#include <mutex>
#include <thread>

namespace flashjit::distributed::detail {

/// Calls `patrol` at short intervals on a thread of its own, until that returns false.
class Watchdog {
 public:
  explicit Watchdog(std::function<bool()> patrol)
      : thread_([patrol = std::move(patrol)](const std::stop_token& stop) {
          std::mutex mutex;
          std::unique_lock lock(mutex);
          std::condition_variable_any sleep;
          while (!stop.stop_requested() && patrol()) {
            sleep.wait_for(lock, stop, kInterval, [] { return false; });
          }
        }) {}

 private:
  static constexpr std::chrono::milliseconds kInterval{20};

  std::jthread thread_;
};

}  // namespace flashjit::distributed::detail
