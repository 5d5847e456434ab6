#include <algorithm>

#include <nlohmann/json.hpp>

#include "command.hpp"
#include "files.hpp"
#include "flashjit/check.hpp"
#include "ranks.hpp"
#include "report.hpp"
#include "safetensors.hpp"

namespace flashjit::cli {
namespace {

constexpr double kTimingSeconds = 0.1;

struct Outcome {
  TimedPlan plan;
  Tensors results{};
  std::optional<Work> work{};
  Speed forward{}, backward{};
  std::optional<Played> played{};
};

Outcome execute(const Engine& engine, const Problem& problem, const RankFlags& ranks) {
  Outcome outcome{timed_plan(engine, problem)};
  const Runner runner(engine, problem, outcome.plan.plan);
  double forward = 0;
  double backward = 0;
  if (ranks.count()) {
    outcome.played = play(engine, problem, runner, ranks);
    forward = outcome.played->forward.kernel_seconds;
    backward = outcome.played->backward.kernel_seconds;
  } else {
    forward = device_seconds(engine, [&] { runner.forward(); }, kTimingSeconds);
    if (problem.options.backward) {
      backward = device_seconds(engine, [&] { runner.backward(); }, kTimingSeconds);
    }
  }
  outcome.results = runner.download();
  outcome.work = runner.count_work();
  outcome.forward = speed_of(problem.variant, false, forward, outcome.work);
  outcome.backward = speed_of(problem.variant, true, backward, outcome.work);
  return outcome;
}

bool all_passed(const std::vector<check::Comparison>& comparisons) {
  return std::ranges::all_of(comparisons, &check::Comparison::passed);
}

Json check_json(const std::vector<check::Comparison>& comparisons) {
  Json tensors;
  for (const check::Comparison& c : comparisons) {
    tensors[c.tensor] = {{"passed", c.passed()},
                         {"error", c.error},
                         {"plain_error", c.plain_error},
                         {"allowance", c.allowance},
                         {"worst", c.worst}};
  }
  return {{"passed", all_passed(comparisons)}, {"tensors", tensors}};
}

class Run final : public Command {
 public:
  void declare(Flags& flags) override {
    flags.add("--backward", problem_.backward, "Also compute dq, dk and dv");
    flags.add("--decode", problem_.decode, "Attend to a KV cache");
    flags.add("--check", check_, "Compare with the float64 reference; exit with 1 if that fails");
    flags.add("--output", "FILE.safetensors", output_,
              "Gets out, lse, and gradients or a changed cache");
    device_.declare(flags);
    ranks_.declare(flags,
                   "Distribute the tokens over this many ranks, all played on the one device");
    problem_.declare(flags);
  }

  int run() override {
    if (output_) refuse_overwriting("--output", *output_, problem_.input);
    if (output_) refuse_overwriting("--output", *output_, problem_.variant);
    if (problem_.decode && ranks_.count()) fail("decoding runs on one rank; leave out --ranks");
    Problem problem(problem_);
    problem.complete();
    note_unused(problem);
    const EngineOptions options = device_.options();
    const Engine engine(options);
    Outcome outcome = execute(engine, problem, ranks_);
    outcome.results.erase("lse_residual");  // only the backward pass has a use for it
    if (output_) write_safetensors(*output_, outcome.results);
    std::vector<check::Comparison> comparisons;
    if (check_) comparisons = compare(problem, outcome.results, options.cpu_threads);

    if (json_) {
      report_json(engine, problem, outcome, comparisons);
    } else {
      report_text(engine, problem, outcome, comparisons);
    }
    return all_passed(comparisons) ? kSuccess : kFailure;
  }

 private:
  void report_json(const Engine& engine, const Problem& problem, const Outcome& outcome,
                   const std::vector<check::Comparison>& comparisons) const {
    Json report = json_of(problem);
    report["device"] = engine.device() == DeviceKind::cuda ? "cuda" : "cpu";
    report["device_name"] = engine.device_name();
    report["plan"] = json_of(outcome.plan);
    report["visible_pairs"] = json_of(outcome.work);
    if (outcome.played) report["ranks"] = json_of(*outcome.played);
    report[first_pass(problem)] = json_of(outcome.forward);
    if (problem.options.backward) report["backward"] = json_of(outcome.backward);
    if (check_) report["check"] = check_json(comparisons);
    if (output_) report["output"] = *output_;
    print_json(report);
  }

  void report_text(const Engine& engine, const Problem& problem, const Outcome& outcome,
                   const std::vector<check::Comparison>& comparisons) const {
    print_line("device", engine.device_name());
    print_problem(problem);
    print_line("plan", text_of(outcome.plan));
    if (outcome.played) print_line("ranks", text_of(*outcome.played));
    print_line(first_pass(problem), text_of(outcome.forward));
    if (problem.options.backward) print_line("backward", text_of(outcome.backward));
    if (output_) print_line("output", *output_);
    if (check_) print_line("check", all_passed(comparisons) ? "passed" : "FAILED");
    for (const check::Comparison& c : comparisons) {
      print_line("", c.passed() ? fmt::format("{}: error {:.3g}, allowed {:.3g}", c.tensor, c.error,
                                              c.allowance)
                                : "FAILED " + c.str());
    }
  }

  ProblemFlags problem_;
  DeviceFlags device_;
  RankFlags ranks_;
  std::optional<std::string> output_;
  bool check_ = false;
};

}  // namespace

std::unique_ptr<Command> make_run() { return std::make_unique<Run>(); }

}  // namespace flashjit::cli
