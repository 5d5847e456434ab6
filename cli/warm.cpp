#include <array>

#include <nlohmann/json.hpp>

#include "command.hpp"
#include "files.hpp"
#include "flashjit/cache.hpp"
#include "pass_flags.hpp"
#include "progress.hpp"
#include "report.hpp"
#include "support/stopwatch.hpp"

namespace flashjit::cli {
namespace {

Json entry_of(const Problem& problem, const std::vector<std::string>& passes) {
  const PlanOptions& options = problem.options;
  Json entry = Json::parse(problem.variant.to_json());
  entry["passes"] = passes;
  entry["deterministic"] = options.deterministic;
  entry["backward_form"] = std::array{"auto", "fused", "split"}[int(options.backward_form)];
  for (const InputGradient& input : options.input_gradients) {
    entry["input_gradients"].push_back(input.name);
  }
  entry["num_splits"] = options.num_splits;
  entry["batch_invariant"] = options.batch_invariant;
  entry["kernels"] = options.kernels == Kernels::portable ? "portable" : "auto";
  entry["allow_tf32"] = options.allow_tf32;
  entry["config"] = options.config;
  return entry;
}

class Warm final : public Command {
 public:
  void declare(Flags& flags) override {
    flags.add("manifest,--manifest", "FILE.json", manifest_,
              "Else the variant that the flags give");
    flags.add("--cache-dir,--output", "FOLDER", folder_, "Default: the user's cache");
    flags.add("--arch", "ARCH,...", architectures_, "Default: the manifest's, else sm_90a");
    flags.add("--tuning", "FILE.json", tuning_, "A tuning database; default: the user's");
    flags.add("--threads", threads_, "Default: one for each core");
    passes_.declare(flags);
    problem_.declare(flags);
  }

  int run() override {
    const std::string text = manifest_text();
    const detail::Stopwatch watch;
    const WarmReport report = compile(text);
    const double seconds = watch.seconds();
    if (json_) {
      print_json({{"directory", report.directory},
                  {"kernels", report.kernels},
                  {"compiled", report.compiled},
                  {"cached", report.cached},
                  {"tuned", report.tuned},
                  {"seconds", seconds}});
      return kSuccess;
    }
    print_line("cache", report.directory);
    print_line("kernels", fmt::format("{} compiled, {} cached; {}", report.compiled, report.cached,
                                      duration_text(seconds)));
    if (report.tuned > 0) print_line("tuned", fmt::format("{} configurations", report.tuned));
    return kSuccess;
  }

 private:
  std::string manifest_text() {
    const std::vector<std::string> passes = passes_.apply(problem_);
    const Json entry = entry_of(Problem(problem_), passes);
    if (!manifest_) return Json{{"variants", Json::array({entry})}}.dump();
    if (passes_.given() || entry != entry_of(Problem({}), passes)) {
      fail("{} gives the variants and their passes; expected no flag for those", *manifest_);
    }
    return read_json_file(*manifest_);
  }

  [[nodiscard]] WarmReport compile(const std::string& text) const {
    Progress bar;
    const auto show = [&](const WarmReport& now) {
      const int done = now.compiled + now.cached;
      if (json_) return;
      bar.show(double(done) / now.kernels, fmt::format("{} of {} kernels", done, now.kernels));
    };
    return warm(text, {.cache_dir = folder_.value_or(""),
                       .manifest_name = manifest_.value_or("the command line"),
                       .architectures = split_all(architectures_),
                       .tuning_file = tuning_.value_or(""),
                       .threads = threads_ ? within("--threads", *threads_, 1, 4096) : 0,
                       .progress = show});
  }

  ProblemFlags problem_;
  PassFlags passes_;
  std::optional<std::string> manifest_, folder_, tuning_;
  std::vector<std::string> architectures_;
  std::optional<std::int64_t> threads_;
};

}  // namespace

std::unique_ptr<Command> make_warm() { return std::make_unique<Warm>(); }

}  // namespace flashjit::cli
