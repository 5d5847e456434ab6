// Runs many cases on threads, judges them, and tells how to repeat those that fail.
#include "tests/differential/batch.hpp"

#include <algorithm>
#include <array>
#include <atomic>
#include <future>
#include <mutex>
#include <thread>

#include <fmt/ranges.h>

#include "flashjit/error.hpp"
#include "support/stopwatch.hpp"
#include "tests/differential/case.hpp"
#include "tests/support/device.hpp"

namespace flashjit::test::differential {
namespace {

thread_local std::vector<std::string> faults;

class Batch {
 public:
  explicit Batch(const Settings& settings)
      : settings_(settings),
        next_seed_(settings.seed),
        end_seed_(std::min(settings.seed + settings.variants,
                           settings.tour ? 1 + static_cast<int>(tour().size()) : kNoLimit)) {}

  void work() {
    for (int seed = next_seed_++; seed < end_seed_ && !late(); seed = next_seed_++) {
      try {
        run_subject(seed, settings_.tour ? tour().at(seed - 1) : random_subject(seed));
      } catch (const std::exception& error) {
        ++failed_;
        say(fmt::format("FAILED: {}\n  {}", flags(seed, 0), error.what()));
      }
    }
  }

  void check_for_hang() {
    const std::scoped_lock lock(holder_mutex_);
    if (!held_ || held_->seconds() < settings_.patience) return;
    abandon(fmt::format("FAILED: {}\n  did not end in {} s", holder_, settings_.patience));
  }

  bool summarise() {
    const int cases = counts_[0] + counts_[1] + counts_[2] + counts_[3];
    say(fmt::format(
        "cases: {} passed, {} failed; {} forward, {} with backward, {} decoding, {} on schedules; "
        "{} with peaked scores; {} variants; {} kernels compiled; {:.0f} s",
        passed_.load(), failed_.load(), counts_[0].load(), counts_[1].load(), counts_[2].load(),
        counts_[3].load(), peaked_.load(), subjects_.load(), engine().cache_statistics().compiled,
        watch_.seconds()));
    return cases > 0 && failed_ == 0;
  }

 private:
  static constexpr int kNoLimit = std::numeric_limits<int>::max();
  static constexpr int kMostFailuresOfOneSubject = 2;

  static void say(const std::string& text) {
    fmt::print("{}\n", text);
    std::fflush(stdout);
  }

  [[noreturn]] void abandon(const std::string& text) {
    ++failed_;
    say(text);
    summarise();
    std::_Exit(1);
  }

  [[nodiscard]] bool late() const {
    return settings_.seconds > 0 && watch_.seconds() > settings_.seconds;
  }

  [[nodiscard]] std::string flags(int seed, int shape) const {
    return fmt::format("{}--case {}:{}:{}", settings_.tour ? "--tour " : "", seed, shape,
                       settings_.work);
  }

  /// Cases take turns on a GPU, so that it is known which of them hung or broke it.
  void on_device(const std::string& label, const std::function<void()>& body) {
    if (!on_gpu()) return body();
    const std::scoped_lock turn(device_mutex_);
    hold(label, detail::Stopwatch());
    try {
      body();
    } catch (const std::exception& error) {
      try {
        engine().synchronize();
      } catch (const PlatformError&) {
        abandon(fmt::format("FAILED: {}\n  the GPU is lost: {}", label, error.what()));
      }
      hold("", std::nullopt);
      throw;
    }
    hold("", std::nullopt);
  }

  void hold(const std::string& label, std::optional<detail::Stopwatch> since) {
    const std::scoped_lock lock(holder_mutex_);
    holder_ = label;
    held_ = since;
  }

  bool run_case(const Subject& subject, int seed, int shape) {
    Case c{subject,
           static_cast<unsigned>(seed) * 1000003U + shape,
           shape,
           settings_.work * std::int64_t{1000000},
           {}};
    const auto label = [&] {
      return fmt::format("{}\n  {}\n  {}", flags(seed, shape), subject.str(), c.description);
    };
    c.on_device = [&](const std::function<void()>& body) { on_device(label(), body); };
    faults.clear();
    try {
      for (const check::Comparison& comparison : c.run()) {
        if (!comparison.passed()) note_fault(comparison.str());
      }
    } catch (const std::exception& error) {
      note_fault(error.what());
      // If another case has broken the GPU, it ends the program first.
      const std::scoped_lock turn(device_mutex_);
    }
    peaked_ += c.peaked ? 1 : 0;
    ++counts_.at(static_cast<std::size_t>(c.kind));
    ++(faults.empty() ? passed_ : failed_);
    if (!faults.empty()) say(fmt::format("FAILED: {}\n  {}", label(), fmt::join(faults, "\n  ")));
    if (faults.empty() && settings_.shape >= 0) say("passed: " + label());
    return faults.empty();
  }

  void run_subject(int seed, const Subject& subject) {
    const int first = std::max(settings_.shape, 0);
    const int end = settings_.shape < 0 ? settings_.shapes : first + 1;
    int shape = first;
    int failures = 0;
    for (; shape < end && failures < kMostFailuresOfOneSubject && !late(); ++shape) {
      failures += run_case(subject, seed, shape) ? 0 : 1;
    }
    ++subjects_;
    say(fmt::format("seed {}: {} of {} passed, at {:.1f} s", seed, shape - first - failures,
                    shape - first, watch_.seconds()));
  }

  const Settings settings_;
  const detail::Stopwatch watch_;
  std::atomic<int> next_seed_;
  const int end_seed_;
  std::array<std::atomic<int>, 4> counts_{};  // by Kind
  std::atomic<int> passed_ = 0, failed_ = 0, peaked_ = 0, subjects_ = 0;

  std::mutex device_mutex_;
  std::mutex holder_mutex_;
  std::string holder_;
  std::optional<detail::Stopwatch> held_;
};

}  // namespace

void note_fault(const std::string& text) { faults.push_back(text); }

bool run_batch(const Settings& settings) {
  fmt::print("on {}\n", engine().device_name());
  Batch batch(settings);
  const unsigned cores = std::max(std::thread::hardware_concurrency(), 1U);
  std::vector<std::future<void>> workers(settings.threads > 0 ? settings.threads : cores);
  for (auto& worker : workers) worker = std::async(std::launch::async, [&] { batch.work(); });
  for (auto& worker : workers) {
    while (worker.wait_for(std::chrono::seconds(1)) != std::future_status::ready) {
      batch.check_for_hang();
    }
    worker.get();
  }
  return batch.summarise();
}

}  // namespace flashjit::test::differential
