#include <cstdio>

#include <CLI/CLI.hpp>

#include "flashjit/flashjit.hpp"
#include "launch.hpp"
#include "workload.hpp"

namespace {

using bench::Settings;
using flashjit::InvalidArgument;

constexpr const char* kSummary =
    R"(Times distributed attention in bf16 with a head size of 128, forward and backward.

  bench_distributed [FLAGS]                              plays all ranks on one device
  mpirun -n 8 bench_distributed --id-file FILE [FLAGS]   runs one rank on each GPU, over NCCL
)";

void declare(CLI::App& app, Settings& settings) {
  const auto numbers = [&](const char* flag, auto& target, const char* help, int least = 1) {
    CLI::Option* option = app.add_option(flag, target, help);
    return option->delimiter(',')->check(CLI::Range(least, 1 << 28))->capture_default_str();
  };
  const auto set_mask = [&](const std::string& text) {
    settings.variant = settings.variant.mask(text);
  };
  const auto set_schedules = [&](const std::vector<std::string>& names) {
    settings.schedules.clear();
    for (const auto& name : names) settings.schedules.push_back(bench::fd::parse_schedule(name));
  };
  const auto set_grid = [&](const std::string& name) {
    if (name == "documents") {
      settings.variant = settings.variant.layout(flashjit::Layout::thd);
      settings.schedules = {bench::fd::Schedule::balanced, bench::fd::Schedule::zigzag};
      return;
    }
    settings.lengths = {4096, 8192, 16384, 32768, 65536, 131072, 262144};
    settings.ranks = {1, 2, 4, 8};
  };
  // First, since the options take effect in this order.
  app.add_option_function<std::string>(
         "--grid", set_grid,
         "long: lengths from 4096 to 262144, and when playing 1, 2, 4 and 8 ranks. documents: "
         "packed documents of random lengths")
      ->check(CLI::IsMember({"long", "documents"}));
  CLI::Option* id = app.add_option("--id-file", settings.id_file, "A new file that all ranks see");
  numbers("--lengths", settings.lengths, "Tokens");
  numbers("--heads", settings.heads, "Query heads");
  numbers("--kv-heads", settings.kv_heads, "Key and value heads");
  numbers("--repeats", settings.repeats, "The fastest counts");
  numbers("--ulysses-degree", settings.ulysses_degree, "Ranks that divide the heads");
  numbers("--seeds", settings.seeds, "Batches of documents")->excludes(id);
  app.add_flag("--predict", settings.predicts,
               "For documents: asks the cost model, and runs nothing")
      ->excludes(id);
  app.add_flag("--steps", settings.lists_steps,
               "For documents: each step's microseconds and blocks")
      ->excludes(id);
  numbers("--ranks", settings.ranks, "When playing")->excludes(id);
  numbers("--margins", settings.margins, "When playing: multiprocessors left free", 0)
      ->excludes(id);
  app.add_option_function<std::string>("--mask", set_mask, "Default: causal");
  app.add_option_function<std::vector<std::string>>("--schedules", set_schedules,
                                                    "Default: zigzag,lightseq,ring,ulysses")
      ->delimiter(',');
}

void run(const Settings& settings) {
  const launch::Process process;
  if (settings.id_file.empty()) {
    if (process.ranks > 1) throw InvalidArgument("several processes need --id-file");
    if (settings.has_documents()) return bench::run_documents(settings);
    if (settings.predicts) throw InvalidArgument("--predict needs --grid documents");
    bench::play(flashjit::Engine(), settings);
    return;
  }
  const flashjit::Engine engine(
      {.device = flashjit::DeviceKind::cuda, .device_index = process.gpu});
  const launch::SharedId id(settings.id_file, process.rank);
  bench::run_rank(engine,
                  bench::fd::Communicator::nccl(engine, id.get(), process.rank, process.ranks),
                  settings);
}

}  // namespace

int main(int argc, char** argv) {
  CLI::App app(kSummary);
  try {
    Settings settings{flashjit::Variant{}.mask(flashjit::dsl::causal())};
    declare(app, settings);
    app.parse(argc, argv);
    run(settings);
    return 0;
  } catch (const CLI::ParseError& error) {
    return app.exit(error) == 0 ? 0 : 2;
  } catch (const std::exception& error) {
    std::fprintf(stderr, "bench_distributed: %s\n", error.what());
    return dynamic_cast<const InvalidArgument*>(&error) != nullptr ? 2 : 1;
  }
}
