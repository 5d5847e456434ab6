// A greedy search: try a batch of the leader's neighbours, and move to the best if it is faster.
#include "flashjit/tune.hpp"

#include <algorithm>
#include <deque>
#include <set>

#include "cache/store.hpp"
#include "runtime/api/plan_state.hpp"
#include "runtime/backend/streams.hpp"
#include "runtime/cuda/nvrtc.hpp"
#include "runtime/tuning/candidates.hpp"
#include "runtime/tuning/choices.hpp"
#include "runtime/tuning/trial.hpp"
#include "support/fail.hpp"
#include "support/log.hpp"
#include "support/stopwatch.hpp"
#include "support/thread_pool.hpp"

namespace flashjit {
namespace detail {
namespace {

constexpr double kLeastGain = 0.01;
constexpr double kTurnSeconds = 0.01;  // of launches in a row
constexpr int kHeatRounds = 5;
constexpr int kFinalRounds = 15;
constexpr int kFinalWins = 12;  // an equal rival gets this many once in 57 times
constexpr int kSpareSpillBytes = 128;

/// What the assembler reports of a configuration's kernels.
struct Flaws {
  int spill_bytes = 0;
  bool slowed = false;

  [[nodiscard]] bool worse_than(const Flaws& other) const {
    return spill_bytes > other.spill_bytes + kSpareSpillBytes || (slowed && !other.slowed);
  }
};

struct Entrant {
  PlanOptions options;
  Plan plan;
  std::vector<double> times{};  ///< one for each round of its last race

  [[nodiscard]] double seconds() const {
    std::vector<double> sorted = times;
    std::ranges::sort(sorted);
    return sorted[sorted.size() / 2];
  }
  [[nodiscard]] bool seems_faster_than(const Entrant& rival) const {
    return seconds() < rival.seconds() * (1 - kLeastGain);
  }
  [[nodiscard]] bool beats(const Entrant& rival) const {
    int wins = 0;
    for (std::size_t i = 0; i < times.size(); ++i) wins += times[i] < rival.times[i] ? 1 : 0;
    return wins >= kFinalWins && seems_faster_than(rival);
  }
};

class Search {
 public:
  Search(const Engine& engine, const Request& request, const Shape& shape, const TunedCall& call,
         const TuneOptions& options)
      : engine_(engine),
        options_(options),
        choice_{engine.device_name(), detail::device_of(engine)->streams()->gpu().arch(), request,
                shape},
        space_(request.variant, shape, choice_.arch),
        trial_(engine, request.variant, call),
        pool_(options.threads),
        default_(enter(space_.pinned(request.options))),
        leader_(default_),
        report_{.database = tuning_path(detail::device_of(engine)->cache_directory())} {}

  TuneReport run() {
    const Choices stored = read_choices(report_.database);
    Store(detail::device_of(engine_)->cache_directory()).check_writable();
    start();
    const Choice* earlier =
        stored.find(choice_.gpu, choice_.pass(), choice_.request, choice_.shape);
    if (earlier != nullptr) retry(*earlier);
    look_around();
    while (!queue_.empty() && time_left() > compile_seconds_ + seconds_to_judge(1)) {
      std::vector<Entrant> entrants = qualify(next_batch());
      if (heat(entrants)) look_around();
      tell();
    }
    tell();
    return report_;
  }

 private:
  [[nodiscard]] double time_left() const { return options_.seconds - watch_.seconds(); }
  /// For a heat of `count` candidates and the final after it.
  [[nodiscard]] double seconds_to_judge(std::size_t count) const {
    const double turns = static_cast<double>((count + 1) * kHeatRounds + 3 * kFinalRounds);
    return turns * turn_seconds_ + check_seconds_ + verify_seconds_;
  }
  [[nodiscard]] std::string text_of(const PlanOptions& options) const {
    return entry_text({choice_.request.variant, options});
  }
  [[nodiscard]] Entrant enter(const PlanOptions& options) const {
    return {options, plan_untuned(detail::device_of(engine_), choice_.request.variant,
                                  choice_.shape, options)};
  }

  void tell() {
    report_.untried = static_cast<int>(queue_.size());
    if (options_.progress) options_.progress(report_);
  }

  /// Without a warning of a slowdown, since most candidates never run.
  [[nodiscard]] Flaws flaws_of(const PlanOptions& options) const {
    Cache cache(detail::device_of(engine_)->cache_directory());
    Flaws flaws;
    for (const KernelSource& unit : space_.units(options)) {
      const nvrtc::Report report(
          nvrtc::find_or_compile_quietly(cache, unit, choice_.arch).entry->log);
      flaws.spill_bytes = std::max(flaws.spill_bytes, report.spill_bytes);
      flaws.slowed |= !report.slowdown.empty();
    }
    return flaws;
  }

  bool verified(const PlanOptions& options) {
    const Stopwatch watch;
    const bool passed = !options_.verify || options_.verify(options);
    verify_seconds_ = watch.seconds();
    return passed;
  }

  void start() {
    if (!verified(default_.options)) {
      fail<InternalError>("the default configuration fails its check: {}",
                          text_of(default_.options));
    }
    const Stopwatch watch;
    trial_.expect(default_.plan);
    check_seconds_ = watch.seconds();
    default_flaws_ = flaws_of(default_.options);
    for (int refinement = 0; refinement < 2; ++refinement) {
      const double once = std::max(trial_.seconds(default_.plan, repeats_), 1e-6);
      repeats_ = static_cast<int>(std::clamp(kTurnSeconds / once, 1.0, 2000.0));
      turn_seconds_ = once * (repeats_ > 1 ? repeats_ + 1 : 1);
      report_.before = report_.after = {default_.options, once};
    }
    seen_.insert(text_of(default_.options));
    tell();
  }

  /// What an earlier run stored must earn its place again, and is then the one to beat.
  void retry(const Choice& earlier) {
    const std::optional<PlanOptions> options = earlier.beneath(choice_.request, choice_.shape);
    if (!options || time_left() < seconds_to_judge(0)) return;
    const PlanOptions pinned = space_.pinned(*options);
    if (!seen_.insert(text_of(pinned)).second) return;
    std::vector<Entrant> entrants = qualify({pinned});
    report_.timed += static_cast<int>(entrants.size());
    if (!entrants.empty() && final(entrants.front())) return;
    if (report_.wrong > 0 ||
        (!entrants.empty() && entrants.front().seconds() > default_.seconds())) {
      forget_choice(report_.database, earlier);
    }
  }

  void look_around() {
    queue_.clear();
    std::set<std::string> queued = seen_;
    for (const PlanOptions& options : space_.neighbours(leader_.options)) {
      if (queued.insert(text_of(options)).second) queue_.push_back(options);
    }
  }

  std::vector<PlanOptions> next_batch() {
    std::vector<PlanOptions> batch;
    while (!queue_.empty() && std::ssize(batch) < pool_.threads()) {
      batch.push_back(queue_.front());
      seen_.insert(text_of(queue_.front()));
      queue_.pop_front();
    }
    return batch;
  }

  /// Whether each compiled, and not much worse than the default did.
  std::vector<char> compile_all(const std::vector<PlanOptions>& batch) {
    const Stopwatch watch;
    std::vector<char> lean(batch.size());
    pool_.run(std::ssize(batch), [&](std::int64_t i, int) {
      try {
        lean[i] = flaws_of(batch[i]).worse_than(default_flaws_) ? 0 : 1;
      } catch (const InternalError& error) {
        log(LogLevel::info, "{} does not compile: {}", text_of(batch[i]), error.what());
      }
    });
    compile_seconds_ = std::max(compile_seconds_, watch.seconds());
    return lean;
  }

  void disqualify(const PlanOptions& options) {
    ++report_.wrong;
    log(LogLevel::warning, "this configuration gives wrong results, a bug in flashjit: {}",
        text_of(options));
  }

  std::vector<Entrant> qualify(const std::vector<PlanOptions>& batch) {
    const std::vector<char> lean = compile_all(batch);
    std::vector<Entrant> entrants;
    for (std::size_t i = 0; i < batch.size(); ++i) {
      if (lean[i] == 0) {
        ++report_.pruned;
      } else if (i > 0 && time_left() < seconds_to_judge(entrants.size() + 1)) {
        seen_.erase(text_of(batch[i]));
        queue_.push_back(batch[i]);
      } else if (Entrant entrant = enter(batch[i]); agrees(entrant)) {
        entrants.push_back(std::move(entrant));
      } else {
        disqualify(batch[i]);
      }
    }
    return entrants;
  }

  bool agrees(const Entrant& entrant) {
    log(LogLevel::debug, "checking {}", text_of(entrant.options));
    try {
      return trial_.agrees(entrant.plan);
    } catch (const PlatformError& error) {
      // After a fault in a kernel, the process can no longer use the GPU.
      fail<PlatformError>("{}, with the configuration {}", error.what(), text_of(entrant.options));
    }
  }

  /// Each round starts with another entrant, so that a drifting clock rate favours none.
  void race(const std::vector<Entrant*>& field, int rounds) {
    for (Entrant* entrant : field) entrant->times.clear();
    for (int round = 0; round < rounds; ++round) {
      for (std::size_t turn = 0; turn < field.size(); ++turn) {
        Entrant& entrant = *field[(turn + round) % field.size()];
        entrant.times.push_back(trial_.seconds(entrant.plan, repeats_));
      }
    }
  }

  /// True if it ends with a new leader.
  bool heat(std::vector<Entrant>& entrants) {
    if (entrants.empty()) return false;
    std::vector<Entrant*> field{&leader_};
    for (Entrant& entrant : entrants) field.push_back(&entrant);
    race(field, kHeatRounds);
    report_.timed += static_cast<int>(entrants.size());
    for (const Entrant& entrant : entrants) {
      log(LogLevel::info, "{:.3f} of the leader's time: {}", entrant.seconds() / leader_.seconds(),
          text_of(entrant.options));
    }
    if (!report_.stored) report_.before.seconds = report_.after.seconds = leader_.seconds();
    Entrant& best = *std::ranges::min_element(entrants, {}, &Entrant::seconds);
    return best.seems_faster_than(leader_) && final(best);
  }

  /// The best of many is likely to have been lucky, so only fresh timings can make it the leader.
  bool final(Entrant& challenger) {
    std::vector<Entrant*> field{&default_, &challenger};
    if (report_.stored) field.push_back(&leader_);
    race(field, kFinalRounds);
    if (!challenger.beats(default_) || (report_.stored && !challenger.beats(leader_))) return false;
    if (!verified(challenger.options)) {
      disqualify(challenger.options);
      return false;
    }
    leader_ = challenger;
    Choice winner = choice_;
    winner.request.options = leader_.options;
    winner.seconds = leader_.seconds();
    winner.default_seconds = default_.seconds();
    store_choices(report_.database, {winner});
    report_.before.seconds = winner.default_seconds;
    report_.after = {leader_.options, winner.seconds};
    report_.stored = true;
    return true;
  }

  const Stopwatch watch_;
  const Engine& engine_;
  const TuneOptions& options_;
  const Choice choice_;  // what is being tuned, with nothing chosen
  const Space space_;
  Trial trial_;
  ThreadPool pool_;
  Entrant default_;
  Entrant leader_;
  TuneReport report_;
  std::deque<PlanOptions> queue_;
  std::set<std::string> seen_;
  int repeats_ = 1;
  Flaws default_flaws_;
  // What each step has been seen to take.
  double compile_seconds_ = 0;
  double check_seconds_ = 0;
  double verify_seconds_ = 0;
  double turn_seconds_ = 0;
};

}  // namespace
}  // namespace detail

TuneReport tune(const Engine& engine, const Variant& variant, const Shape& shape,
                const PlanOptions& options, const TunedCall& call,
                const TuneOptions& tune_options) {
  using namespace detail;
  if (engine.device() != DeviceKind::cuda) {
    fail("tune needs an engine on a GPU; the CPU back end has nothing to choose");
  }
  if (!(tune_options.seconds > 0) || tune_options.threads < 0) {
    fail("TuneOptions has {} seconds and {} threads; expected more than 0, and 0 or more",
         tune_options.seconds, tune_options.threads);
  }
  const Request request{variant, only_pass(kPasses[call.index()], options)};
  if (!options.config.empty() || request.options.backward_form != BackwardForm::automatic ||
      request.options.num_splits != 0) {
    fail("tune chooses the config, the backward form and the splits itself; expected none given");
  }
  if (request.options.batch_invariant) {
    fail("a batch-invariant plan cannot be tuned: its bits would depend on the planned shape");
  }
  return Search(engine, request, complete_shape(shape), call, tune_options).run();
}

}  // namespace flashjit
