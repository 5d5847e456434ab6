#include "support/fork.hpp"

#include <latch>
#include <thread>

#include "cache/cache.hpp"
#include "flashjit/log.hpp"
#include "flashjit/variant.hpp"
#include "runtime/tuning/choices.hpp"
#include "support/file.hpp"
#include "tests/cache/sandbox.hpp"

namespace flashjit::test {
namespace {

using namespace detail;

/// Checks `in_child` in a fork that is made while another thread's `work` is inside `pause`.
void fork_during(const std::function<void(const std::function<void()>& pause)>& work,
                 const std::function<bool()>& in_child) {
  std::latch paused(1);
  std::latch forked(1);
  std::thread other(work, [&] {
    paused.count_down();
    forked.wait();
  });
  paused.wait();
  Child child([&] {
    alarm(5);
    return in_child();
  });
  forked.count_down();
  other.join();
  child.finish();
}

TEST_CASE("a child compiles the kernel that another thread of its parent was compiling") {
  const Sandbox sandbox;
  Cache cache(sandbox.path());
  const auto get = [&](const std::function<void()>& meanwhile) {
    const auto compile = [&] {
      meanwhile();
      return CacheEntry{"binary"};
    };
    return cache.get({1, 2}, "kernel", compile).entry->binary == "binary";
  };
  fork_during(get, [&] { return get([] {}); });
}

TEST_CASE(
    "a child plans and records though another thread of its parent was in the log's callback") {
  const Sandbox sandbox;
  const std::string path = sandbox.path() + "/damaged.json";
  replace_file(path, std::array{std::string_view("{")});
  std::function<void()> warn;
  SUBCASE("tuning") {
    warn = [&] { (void)tuned_options(path, "H100", {}, {}); };
  }
  SUBCASE("recording") {
    setenv("FLASHJIT_RECORD", path.c_str(), 1);
    warn = [] { record({}, ""); };
  }
  fork_during(
      [&](const std::function<void()>& pause) {
        set_log(LogLevel::warning, [&](LogLevel, const std::string&) { pause(); });
        warn();
        set_log(LogLevel::warning);
      },
      [&] {
        warn();
        return true;
      });
  unsetenv("FLASHJIT_RECORD");
}

TEST_CASE("a child makes the value that another thread of its parent had begun") {
  const auto value = [](int number, const std::function<void()>& meanwhile) {
    return once([&] {
      meanwhile();
      return number;
    });
  };
  fork_during([&](const std::function<void()>& pause) { value(1, pause); },
              [&] { return value(2, [] {}) == 2; });
  CHECK(value(3, [] {}) == 1);
}

TEST_CASE("a fork waits for a mutex that threads hold in turns, but not for its own guard") {
  Mutex mutex;
  bool half_done = false;
  std::latch started(2);
  const auto work = [&](const std::stop_token& stop) {
    for (started.count_down(); !stop.stop_requested();) {
      const std::lock_guard lock(mutex);
      half_done = true;
      usleep(1000);
      const ForkGuard nested;
      half_done = false;
    }
  };
  const std::array threads{std::jthread(work), std::jthread(work)};
  started.wait();
  for (int round = 0; round < 10; ++round) {
    Child([&] {
      alarm(5);
      const std::lock_guard lock(mutex);
      return !half_done;
    }).finish();
  }
  const ForkGuard own;
  Child([] { return true; }).finish();
}

// The sanitizers' own allocators do not survive such a fork.
#if !defined(__SANITIZE_ADDRESS__) && !defined(__SANITIZE_THREAD__)
TEST_CASE("a child builds expressions though another thread of its parent was doing so") {
  const auto build = [] { return Variant().mask("causal && (q + kv) % 7 != 1").to_json(); };
  const std::string expected = build();
  const std::jthread other([&](const std::stop_token& stop) {
    while (!stop.stop_requested()) build();
  });
  for (int round = 0; round < 100; ++round) {
    Child child([&] {
      alarm(5);
      return build() == expected;
    });
    REQUIRE(child.wait() == 0);
  }
}
#endif

}  // namespace
}  // namespace flashjit::test
