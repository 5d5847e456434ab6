#include <algorithm>

#include <fmt/format.h>
#include <fmt/ranges.h>
#include <nlohmann/json.hpp>

#include "command.hpp"
#include "files.hpp"
#include "ranks.hpp"
#include "report.hpp"
#include "support/file.hpp"
#include "timeline.hpp"

namespace flashjit::cli {
namespace {

using distributed::Pass;
using distributed::Simulation;
using distributed::StepRecord;

/// Above this the table is too long to read, and is printed only on request.
constexpr int kMostRanksInTable = 16;

struct RankTotals {
  RankTotals(const Simulation& simulation, int rank) : buffer_bytes(simulation.buffer_bytes(rank)) {
    for (const StepRecord& step : simulation.steps(rank)) {
      kernel_seconds += step.compute_seconds;
      bytes_sent += step.bytes_sent;
    }
  }
  double kernel_seconds = 0;
  std::int64_t bytes_sent = 0;
  std::size_t buffer_bytes;
};

Json tokens_json(const Simulation& simulation, int rank) {
  Json ranges = Json::array();
  for (const auto& [begin, end] : simulation.query_tokens(rank)) ranges.push_back({begin, end});
  return ranges;
}

Json rank_json(const Simulation& simulation, int rank, bool with_steps) {
  const RankTotals totals(simulation, rank);
  Json report{{"tokens", tokens_json(simulation, rank)},
              {"flops", simulation.flops(rank)},
              {"kernel_seconds", totals.kernel_seconds},
              {"bytes_sent", totals.bytes_sent},
              {"buffer_bytes", totals.buffer_bytes}};
  if (!with_steps) return report;
  Json& steps = report["steps"] = Json::array();
  for (const StepRecord& step : simulation.steps(rank)) {
    steps.push_back({{"actions", simulation.describe(rank, static_cast<int>(steps.size()))},
                     {"bytes_sent", step.bytes_sent},
                     {"bytes_received", step.bytes_received},
                     {"kernel_seconds", step.compute_seconds},
                     {"transfer_seconds", step.transfer_seconds},
                     {"wait_seconds", step.wait_seconds}});
  }
  return report;
}

void print_table(const Simulation& simulation, int ranks) {
  fmt::print("\nstep  rank  actions, with tokens as begin:end\n");
  for (int step = 0; step < std::ssize(simulation.steps(0)); ++step) {
    for (int rank = 0; rank < ranks; ++rank) {
      const std::vector<std::string> actions = simulation.describe(rank, step);
      fmt::print("{:>4}  {:>4}  {}\n", step, rank,
                 actions.empty() ? "idle" : fmt::to_string(fmt::join(actions, "; ")));
    }
  }
}

void print_summary(const Simulation& simulation, int ranks) {
  double busy = 0;
  RankTotals most(simulation, 0);
  for (int rank = 0; rank < ranks; ++rank) {
    const RankTotals totals(simulation, rank);
    busy += totals.kernel_seconds;
    most.kernel_seconds = std::max(most.kernel_seconds, totals.kernel_seconds);
    most.bytes_sent = std::max(most.bytes_sent, totals.bytes_sent);
    most.buffer_bytes = std::max(most.buffer_bytes, totals.buffer_bytes);
  }
  print_line("check", "passed: every visible block once, and no deadlock");
  print_line("predicted",
             fmt::format("{}, {:.1f}% idle; the busiest rank has {:.3f} times the mean work",
                         duration_text(simulation.seconds()), 100 * simulation.idle_share(),
                         busy > 0 ? most.kernel_seconds * ranks / busy : 1));
  print_line("traffic",
             fmt::format("{} in all, at most {} from one rank", bytes_text(simulation.bytes_sent()),
                         bytes_text(most.bytes_sent)));
  print_line("buffers", fmt::format("at most {} on one rank",
                                    bytes_text(static_cast<std::int64_t>(most.buffer_bytes))));
}

class ScheduleCommand final : public Command {
 public:
  void declare(Flags& flags) override {
    flags.add("--backward", problem_.backward, "Show the backward pass instead of the forward one");
    flags.add("--steps", steps_, "List the steps even for more than 16 ranks");
    flags.add("--svg", "FILE.svg", svg_, "Gets the predicted timeline as a picture");
    flags.add("--trace", "FILE.json", trace_, "Gets it as a Chrome trace");
    ranks_.declare(flags, "From 1 to 1024; required");
    flags.group("The machine to predict for");
    flags.add("--tflops", tflops_, "What the kernels sustain; default: 600");
    flags.add("--memory", memory_, "GB/s of device memory; default: 2500");
    flags.add("--link", link_, "GB/s each way for a rank within a node; default: 150");
    flags.add("--network", network_, "GB/s each way for a rank between nodes; default: 40");
    flags.add("--node", node_, "Ranks in a node; default: 8");
    flags.add("--latency", latency_, "Microseconds for a step's messages; default: 20");
    problem_.declare(flags);
  }

  int run() override {
    const std::optional<int> ranks = ranks_.count();
    if (!ranks) fail("schedule needs --ranks");
    if (svg_ && svg_ == trace_) fail("--svg and --trace name one file; expected two");
    for (const auto& source : {problem_.input, problem_.variant}) {
      if (svg_) refuse_overwriting("--svg", *svg_, source);
      if (trace_) refuse_overwriting("--trace", *trace_, source);
    }
    const Problem problem(problem_);
    note_unused(problem);
    distributed::Options options = ranks_.options(problem);
    options.machine = machine();
    const Simulation simulation(problem.variant, problem.shape, *ranks,
                                problem_.backward ? Pass::backward : Pass::forward, options);
    simulation.check();
    if (svg_) detail::write_text(*svg_, timeline_svg(simulation, *ranks));
    if (trace_) detail::write_text(*trace_, timeline_trace(simulation, *ranks));
    if (json_) {
      report_json(problem, simulation, *ranks);
    } else {
      report_text(problem, simulation, *ranks);
    }
    return kSuccess;
  }

 private:
  [[nodiscard]] distributed::Machine machine() const {
    const auto rate = [](const char* flag, std::optional<double> given, double fallback) {
      if (given && *given <= 0) fail("{} is {}; expected a number above 0", flag, *given);
      return given.value_or(fallback);
    };
    if (latency_ && *latency_ < 0) fail("--latency is {}; expected 0 or more", *latency_);
    const distributed::Machine usual;
    return {rate("--tflops", tflops_, usual.tflops),
            rate("--memory", memory_, usual.memory_gb_per_s),
            rate("--link", link_, usual.link_gb_per_s),
            rate("--network", network_, usual.network_gb_per_s),
            within("--node", node_.value_or(usual.ranks_per_node), 1, Simulation::kMaxRanks),
            latency_ ? *latency_ * 1e-6 : usual.latency_seconds};
  }

  [[nodiscard]] bool lists_steps(int ranks) const { return steps_ || ranks <= kMostRanksInTable; }
  [[nodiscard]] const char* pass() const { return problem_.backward ? "backward" : "forward"; }

  void report_json(const Problem& problem, const Simulation& simulation, int ranks) const {
    Json report = json_of(problem);
    report["schedule"] = name_of(simulation.schedule());
    report["pass"] = pass();
    report["check"] = {{"passed", true}};
    report["predicted_seconds"] = simulation.seconds();
    report["idle_share"] = simulation.idle_share();
    report["bytes_sent"] = simulation.bytes_sent();
    for (int rank = 0; rank < ranks; ++rank)
      report["ranks"].push_back(rank_json(simulation, rank, lists_steps(ranks)));
    print_json(report);
  }

  void report_text(const Problem& problem, const Simulation& simulation, int ranks) const {
    print_problem(problem);
    print_line(
        "schedule",
        fmt::format("{} on {} ranks, {}, {} steps{}", name_of(simulation.schedule()), ranks, pass(),
                    simulation.steps(0).size(), lists_steps(ranks) ? "" : " (--steps lists them)"));
    print_summary(simulation, ranks);
    if (lists_steps(ranks)) print_table(simulation, ranks);
  }

  ProblemFlags problem_;
  RankFlags ranks_;
  std::optional<double> tflops_, memory_, link_, network_, latency_;
  std::optional<std::int64_t> node_;
  std::optional<std::string> svg_, trace_;
  bool steps_ = false;
};

}  // namespace

std::unique_ptr<Command> make_schedule() { return std::make_unique<ScheduleCommand>(); }

}  // namespace flashjit::cli
