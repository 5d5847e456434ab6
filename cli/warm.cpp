#include <array>
#include <filesystem>
#include <utility>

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
    flags.add(
        "manifest,--manifest", "FILE.json", manifests_,
        "Manifests, and models' folders or config.json; else the variant that the flags give");
    flags.add("--cache-dir,--output", "FOLDER", folder_, "Default: the user's cache");
    flags.add("--arch", "ARCH,...", architectures_, "Default: the manifest's, else sm_90a");
    flags.add("--tuning", "FILE.json", tuning_, "A tuning database; default: the user's");
    flags.add("--threads", threads_, "Default: one for each core");
    passes_.declare(flags);
    problem_.declare(flags);
  }

  int run() override {
    WarmOptions options;
    const std::vector<ManifestText> texts = read_inputs(options);
    const detail::Stopwatch watch;
    const WarmReport report = compile(texts, options);
    const double seconds = watch.seconds();
    if (json_) {
      print_json({{"directory", report.directory},
                  {"kernels", report.kernels},
                  {"compiled", report.compiled},
                  {"cached", report.cached},
                  {"tuned", report.tuned},
                  {"models", report.models},
                  {"seconds", seconds}});
      return kSuccess;
    }
    for (const std::string& model : report.models) print_line("model", model);
    print_line("cache", report.directory);
    print_line("kernels", fmt::format("{} compiled, {} cached; {}", report.compiled, report.cached,
                                      duration_text(seconds)));
    if (report.tuned > 0) print_line("tuned", fmt::format("{} configurations", report.tuned));
    return kSuccess;
  }

 private:
  /// Also gives `options` the flags that apply to files.
  std::vector<ManifestText> read_inputs(WarmOptions& options) const {
    ProblemFlags flags = problem_;
    const std::vector<std::string> passes = passes_.apply(flags);
    if (manifests_.empty()) {
      const Json variants = Json::array({entry_of(Problem(flags), passes)});
      return {{"the command line", Json{{"variants", variants}}.dump()}};
    }
    if (passes_.given()) options.passes = passes;
    if (const auto name = std::exchange(flags.dtype, {})) options.dtype = parse_dtype(*name);
    if (const auto name = std::exchange(flags.key_dtype, {}))
      options.key_dtype = parse_dtype(*name);
    if (entry_of(Problem(flags), passes) != entry_of(Problem({}), passes))
      fail("{} gives the variants; expected no flag for those", manifests_.front());
    std::vector<ManifestText> texts;
    for (std::filesystem::path path : manifests_) {
      if (path.empty()) fail("a manifest's name is empty; expected FILE.json");
      if (std::error_code unseen; is_directory(path, unseen)) path /= "config.json";
      texts.push_back({path, read_json_file(path)});
    }
    return texts;
  }

  [[nodiscard]] WarmReport compile(const std::vector<ManifestText>& texts,
                                   WarmOptions options) const {
    Progress bar;
    options.progress = [&](const WarmReport& now) {
      const int done = now.compiled + now.cached;
      if (json_) return;
      bar.show(double(done) / now.kernels, fmt::format("{} of {} kernels", done, now.kernels));
    };
    options.cache_dir = folder_.value_or("");
    options.architectures = split_all(architectures_);
    options.tuning_file = tuning_.value_or("");
    options.threads = threads_ ? within("--threads", *threads_, 1, 4096) : 0;
    return warm(texts, options);
  }

  ProblemFlags problem_;
  PassFlags passes_;
  std::optional<std::string> folder_, tuning_;
  std::vector<std::string> manifests_, architectures_;
  std::optional<std::int64_t> threads_;
};

}  // namespace

std::unique_ptr<Command> make_warm() { return std::make_unique<Warm>(); }

}  // namespace flashjit::cli
