#include <cerrno>
#include <cmath>
#include <cstdio>
#include <cstdlib>
#include <filesystem>
#include <system_error>

#include <nlohmann/json.hpp>

#include "command.hpp"
#include "grids.hpp"
#include "report.hpp"

namespace flashjit::cli {
namespace {

struct TemporaryFolder {
  TemporaryFolder() : path(std::filesystem::temp_directory_path() / "flashjit-bench-XXXXXX") {
    if (mkdtemp(path.data()) == nullptr) {
      throw std::system_error(errno, std::generic_category(), "cannot make " + path);
    }
  }
  TemporaryFolder(const TemporaryFolder&) = delete;
  TemporaryFolder& operator=(const TemporaryFolder&) = delete;
  ~TemporaryFolder() {
    std::error_code ignored;
    std::filesystem::remove_all(path, ignored);
  }

  std::string path;
};

struct Pass {
  std::string name;
  Speed speed{};
  std::optional<double> host_seconds{};  ///< on the CPU a launch is the whole work
};

struct Measurement {
  std::optional<Work> work;
  std::vector<Pass> passes{};
};

Measurement measure(const Engine& engine, const Problem& problem, double budget) {
  const Runner runner(engine, problem, timed_plan(engine, problem).plan);
  Measurement result{runner.count_work()};
  const auto add = [&](bool backward, const std::function<void()>& launch) {
    const double seconds = device_seconds(engine, launch, budget);
    Pass pass{backward ? "backward" : first_pass(problem),
              speed_of(problem.variant, backward, seconds, result.work)};
    if (engine.device() == DeviceKind::cuda) pass.host_seconds = host_seconds(engine, launch);
    result.passes.push_back(pass);
  };
  add(false, [&] { runner.forward(); });
  if (problem.options.backward) add(true, [&] { runner.backward(); });
  return result;
}

class Bench final : public Command {
 public:
  void declare(Flags& flags) override {
    flags.add("--grid", "NAME", grid_,
              "dense, odd, varlen, variants, fp8 or decode; else one shape");
    flags.add("--filter", "TEXT", filter_, "Only the cases whose names contain this");
    flags.add("--list", list_, "Name the cases without running them");
    flags.add("--backward", problem_.backward, "Also time the backward pass");
    flags.add("--decode", problem_.decode, "Time decoding instead");
    flags.add("--seconds", seconds_, "Of trials for each pass of each case; default: 0.3");
    flags.add("--no-plan-times", no_plan_times_, "Do not time a cold plan and one from disk");
    device_.declare(flags);
    problem_.declare(flags);
  }

  int run() override {
    const double budget = seconds_.value_or(0.3);
    if (!(budget > 0 && budget <= 3600))
      fail("--seconds is {}; expected above 0, up to 3600", budget);
    const std::vector<BenchCase> cases = chosen_cases();
    std::optional<Engine> engine;
    for (const BenchCase& entry : cases) {
      Problem problem(entry.flags);
      note_unused(problem);
      report_["cases"].push_back({{"name", entry.name}});
      report_["cases"].back().update(json_of(problem));
      if (list_) {
        if (!json_) fmt::print("{:<38} {}\n", entry.name, problem.summary());
        continue;
      }
      problem.complete();
      if (!engine) engine = start(problem);
      record(entry.name, measure(*engine, problem, budget));
    }
    if (cases.size() > 1) summarise();
    if (json_) print_json(report_);
    return kSuccess;
  }

 private:
  [[nodiscard]] std::vector<BenchCase> chosen_cases() const {
    if (!grid_ && filter_) fail("--filter chooses among the cases of a grid; add --grid");
    if (!grid_) return {{"given", problem_}};
    std::vector<BenchCase> cases = grid_cases(*grid_, problem_);
    std::erase_if(cases, [&](const BenchCase& entry) {
      return entry.name.find(filter_.value_or("")) == std::string::npos;
    });
    if (cases.empty())
      fail("no case has '{}' in its name; --list shows them", filter_.value_or(""));
    return cases;
  }

  void say(std::string_view label, std::string_view text) const {
    if (!json_) print_line(label, text);
  }

  Engine start(const Problem& first) {
    Engine engine(device_.options());
    report_["device_name"] = engine.device_name();
    say("device", engine.device_name());
    if (!grid_ && !json_) print_problem(first);
    if (no_plan_times_) return engine;
    // Two engines in turn on a cache of their own: the first compiles, the second reads.
    const TemporaryFolder cache;
    EngineOptions options = device_.options();
    options.cache_dir = cache.path;
    for (const std::string state : {"cold", "disk"}) {
      const TimedPlan timed = timed_plan(Engine(options), first);
      if (state == "disk" && timed.kernels.from_disk == 0) break;  // the CPU keeps none there
      report_["plan"][state] = json_of(timed);
      say("plan, " + state, text_of(timed));
    }
    return engine;
  }

  void record(const std::string& name, const Measurement& measured) {
    Json& entry = report_["cases"].back();
    entry["visible_pairs"] = json_of(measured.work);
    for (const Pass& pass : measured.passes) {
      entry[pass.name] = json_of(pass.speed);
      std::string text = text_of(pass.speed);
      if (pass.host_seconds) {
        entry[pass.name]["host_seconds"] = *pass.host_seconds;
        text += fmt::format("; host {} a launch", duration_text(*pass.host_seconds));
      }
      say(pass.name, grid_ ? fmt::format("{:<38} {}", name, text) : text);
      const auto rate = pass.name == "decode" ? pass.speed.terabytes_per_second : pass.speed.tflops;
      if (rate) log_rates_[pass.name].push_back(std::log(*rate));
    }
    std::fflush(stdout);
  }

  void summarise() {
    for (const std::string pass : {"forward", "backward", "decode"}) {
      const std::vector<double>& logs = log_rates_[pass];
      if (logs.size() != report_["cases"].size()) continue;
      double mean = 0;
      for (const double value : logs) mean += value / static_cast<double>(logs.size());
      const bool bytes = pass == "decode";
      report_[bytes ? "geometric_mean_terabytes_per_second" : "geometric_mean_tflops"][pass] =
          std::exp(mean);
      say(pass, fmt::format("{:<38} {:.4g} {}", "geometric mean", std::exp(mean),
                            bytes ? "TB/s" : "TFLOP/s"));
    }
  }

  ProblemFlags problem_;
  DeviceFlags device_;
  std::optional<std::string> grid_, filter_;
  std::optional<double> seconds_;
  bool list_ = false;
  bool no_plan_times_ = false;

  Json report_;
  std::map<std::string, std::vector<double>> log_rates_;
};

}  // namespace

std::unique_ptr<Command> make_bench() { return std::make_unique<Bench>(); }

}  // namespace flashjit::cli
