#include "flashjit/tune.hpp"

#include <algorithm>

#include <nlohmann/json.hpp>

#include "command.hpp"
#include "operands.hpp"
#include "pass_flags.hpp"
#include "progress.hpp"
#include "report.hpp"
#include "support/stopwatch.hpp"

namespace flashjit::cli {
namespace {

using Settings = std::map<std::string, std::string>;

/// The same variant at a size that the float64 reference can judge, with lengths that end in the
/// middle of every kind of tile.
Problem sample_of(Problem problem, const ProblemFlags& given) {
  const Shape& shape = problem.shape;
  const bool packed = problem.variant.layout() == Layout::thd;
  ProblemFlags flags{.kv_heads = 1, .backward = given.backward, .decode = given.decode};
  flags.heads = std::min<std::int64_t>(shape.heads / shape.kv_heads, given.decode ? 16 : 2);
  flags.seq_q =
      std::clamp<std::int64_t>(shape.seq_q / (packed ? std::max<std::int64_t>(shape.batch, 1) : 1),
                               1, given.decode ? 8 : 411);
  flags.seq_k = std::clamp<std::int64_t>(shape.seq_k, 1, given.decode ? 2011 : 613);
  flags.batch = packed || given.decode ? 2 : 1;
  flags.page_size = given.page_size;
  Tensors none;
  Operands operands =
      (given.decode ? decode_operands_from : operands_from)(flags, problem.variant, none);
  problem.shape = operands.shape;
  problem.operands = std::move(operands.tensors);
  problem.listed = 3;
  problem.complete();
  return problem;
}

bool passes_the_reference(const Engine& engine, Problem sample, const PlanOptions& options) {
  sample.options = options;
  // Backward takes its log-sum-exp from a forward call.
  sample.options.forward = !options.decode;
  const Runner runner(engine, sample, engine.plan(sample.variant, sample.shape, sample.options));
  runner.forward();
  if (options.backward) runner.backward();
  engine.synchronize();
  bool passed = true;
  for (const check::Comparison& comparison : compare(sample, runner.download(), 0)) {
    if (comparison.passed()) continue;
    passed = false;
    fmt::print(stderr, "flashjit: against the reference, {}\n", comparison.str());
  }
  return passed;
}

Settings settings_of(const PlanOptions& options) {
  Settings settings;
  for (const auto& [name, value] : options.config) settings[name] = std::to_string(value);
  if (options.backward) {
    settings["backward_form"] = options.backward_form == BackwardForm::fused ? "fused" : "split";
  }
  if (options.decode) {
    settings["num_splits"] = options.num_splits == 0 ? "auto" : std::to_string(options.num_splits);
  }
  return settings;
}

Json json_of(const TimedOptions& timed) {
  const PlanOptions& options = timed.options;
  Json json{{"seconds", timed.seconds}, {"config", options.config}};
  if (options.backward) json["backward_form"] = settings_of(options).at("backward_form");
  if (options.decode) json["num_splits"] = options.num_splits;
  return json;
}

void print_table(const std::string& pass, const TuneReport& report) {
  const auto row = [](std::string_view label, std::string_view name, std::string_view before,
                      std::string_view after) {
    print_line(label, fmt::format("{:<32} {:>10} {:>10}", name, before, after));
  };
  row(pass, "", "before", "after");
  row("", "time", duration_text(report.before.seconds), duration_text(report.after.seconds));
  Settings before = settings_of(report.before.options);
  for (const auto& [name, value] : settings_of(report.after.options)) {
    if (before[name] != value) row("", name, before[name].empty() ? "-" : before[name], value);
  }
  print_line("", fmt::format("candidates: {} timed, {} pruned, {} wrong, {} left for lack of time",
                             report.timed, report.pruned, report.wrong, report.untried));
  print_line("", report.stored
                     ? fmt::format("{:.3f} times as fast; stored in {}",
                                   report.before.seconds / report.after.seconds, report.database)
                     : "none was surely faster than the default; nothing is stored");
  std::fflush(stdout);
}

class Tune final : public Command {
 public:
  void declare(Flags& flags) override {
    flags.add("--seconds", seconds_, "The budget for all passes together; default: 30");
    flags.add("--cache-dir", "FOLDER", folder_, "Holds the database; default: the user's cache");
    flags.add("--threads", threads_, "For compiling; default: one for each core");
    passes_.declare(flags);
    problem_.declare(flags);
  }

  int run() override {
    budget_ = seconds_.value_or(30);
    if (!(budget_ > 0 && budget_ <= 86400))
      fail("--seconds is {}; expected above 0, up to 86400", budget_);
    within("--threads", threads_.value_or(1), 1, 4096);
    const std::vector<std::string> passes = passes_.apply(problem_);
    if (passes.size() > 1 && passes.back() == "decode") {
      fail("decoding has shapes of its own; tune it in a separate run");
    }
    if (!problem_.config.empty() || problem_.backward_form || problem_.splits) {
      fail("tune chooses --config, --backward-form and --splits itself; leave them out");
    }
    Problem problem(problem_);
    note_unused(problem);
    const Engine engine({.device = DeviceKind::cuda, .cache_dir = folder_.value_or("")});
    if (!json_) print_line("device", engine.device_name());
    if (!json_) print_problem(problem);
    std::fflush(stdout);
    Json report = cli::json_of(problem);
    report["device_name"] = engine.device_name();

    const Problem sample = sample_of(problem, problem_);
    problem.complete();
    const Runner runner(engine, problem,
                        engine.plan(problem.variant, problem.shape, problem.options));
    int wrong = 0;
    for (std::size_t i = 0; i < passes.size(); ++i) {
      runner.forward();
      const double share = (budget_ - watch_.seconds()) / static_cast<double>(passes.size() - i);
      const TuneReport result = search(engine, problem, sample, call_of(runner, passes[i]), share);
      wrong += result.wrong;
      if (!json_) print_table(passes[i], result);
      report["database"] = result.database;
      report[passes[i]] = {{"before", json_of(result.before)}, {"after", json_of(result.after)},
                           {"stored", result.stored},          {"timed", result.timed},
                           {"pruned", result.pruned},          {"wrong", result.wrong},
                           {"untried", result.untried}};
    }
    report["seconds"] = watch_.seconds();
    if (json_) print_json(report);
    if (!json_) print_line("total", duration_text(watch_.seconds()));
    return wrong == 0 ? kSuccess : kFailure;
  }

 private:
  static TunedCall call_of(const Runner& runner, const std::string& pass) {
    if (pass == "forward") return runner.forward_arguments();
    if (pass == "backward") return runner.backward_arguments();
    return runner.decode_arguments();
  }

  [[nodiscard]] TuneReport search(const Engine& engine, const Problem& problem,
                                  const Problem& sample, const TunedCall& call,
                                  double seconds) const {
    Progress bar;
    const auto show = [&](const TuneReport& now) {
      if (json_) return;
      bar.show(watch_.seconds() / budget_,
               fmt::format("{} timed; {}, from {}", now.timed, duration_text(now.after.seconds),
                           duration_text(now.before.seconds)));
    };
    const auto verify = [&](const PlanOptions& options) {
      return passes_the_reference(engine, sample, options);
    };
    return tune(engine, problem.variant, problem.shape, problem.options, call,
                {.seconds = std::max(seconds, 1e-3),
                 .threads = static_cast<int>(threads_.value_or(0)),
                 .verify = verify,
                 .progress = show});
  }

  ProblemFlags problem_;
  PassFlags passes_;
  std::optional<double> seconds_;
  std::optional<std::string> folder_;
  std::optional<std::int64_t> threads_;

  double budget_ = 0;
  detail::Stopwatch watch_;
};

}  // namespace

std::unique_ptr<Command> make_tune() { return std::make_unique<Tune>(); }

}  // namespace flashjit::cli
