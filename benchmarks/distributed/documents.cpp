// The grid `documents`: causal attention within packed documents, drawn anew for each seed.
#include <algorithm>
#include <chrono>
#include <cmath>
#include <cstdio>
#include <map>
#include <random>

#include <fmt/core.h>

#include "flashjit/dsl.hpp"
#include "workload.hpp"

namespace bench {
namespace {

/// Each figure for each seed, in the order in which they first came.
class Table {
 public:
  void add(const std::string& name, double value) {
    if (!values_.contains(name)) names_.push_back(name);
    values_[name].push_back(value);
  }
  void print() {
    fmt::print("{:<56} {:>8} {:>8} {:>8}\n", "", "median", "least", "most");
    for (const std::string& name : names_) {
      std::vector<double>& all = values_[name];
      std::ranges::sort(all);
      fmt::print("{:<56} {:>8.3f} {:>8.3f} {:>8.3f}\n", name,
                 (all[(all.size() - 1) / 2] + all[all.size() / 2]) / 2, all.front(), all.back());
    }
    std::fflush(stdout);
  }

 private:
  std::vector<std::string> names_;
  std::map<std::string, std::vector<double>> values_;
};

double milliseconds_to_choose(const flashjit::Variant& variant, const flashjit::Shape& shape,
                              int ranks, const fd::Options& options) {
  const auto start = std::chrono::steady_clock::now();
  (void)fd::choose_sharding(variant, shape, ranks, options);
  return std::chrono::duration<double, std::milli>(std::chrono::steady_clock::now() - start)
      .count();
}

/// The same documents as a mask that reads each token's number.
double milliseconds_from_ids(const Documents& documents, flashjit::Shape shape, int ranks) {
  std::vector<int> ids;
  for (int i = 1; i < std::ssize(documents.boundaries); ++i) ids.resize(documents.boundaries[i], i);
  const flashjit::Input input = flashjit::dsl::input<int>("ids");
  const auto variant = flashjit::Variant{}.mask(
      flashjit::dsl::causal() && input(flashjit::dsl::q) == input(flashjit::dsl::kv));
  shape.batch = 1;
  return milliseconds_to_choose(
      variant, shape, ranks,
      {.schedule = fd::Schedule::balanced,
       .inputs = {{input, {ids.data(), flashjit::DType::int32, {shape.seq_q}}}}});
}

void predict(const Settings& settings, const Documents& documents, const flashjit::Shape& shape,
             int ranks, Table& table) {
  const flashjit::Variant& variant = settings.variant;
  const auto options = [&](fd::Schedule schedule) {
    return fd::Options{.schedule = schedule,
                       .cu_seqlens = documents.tensor(),
                       .ulysses_degree = static_cast<int>(settings.ulysses_degree)};
  };
  table.add("ms to choose, from cu_seqlens",
            milliseconds_to_choose(variant, shape, ranks, options(fd::Schedule::balanced)));
  table.add("ms to choose, from a mask's input", milliseconds_from_ids(documents, shape, ranks));
  for (const fd::Pass pass : kPasses) {
    const fd::Simulation blind(variant, shape, ranks, pass, {.schedule = fd::Schedule::zigzag});
    for (const fd::Schedule schedule : settings.schedules) {
      const fd::Simulation simulation(variant, shape, ranks, pass, options(schedule));
      std::vector<double> seconds(ranks);
      for (int rank = 0; rank < ranks; ++rank)
        seconds[rank] = Totals(simulation.steps(rank)).kernel_seconds;
      const std::string name = fmt::format("{} {}, ", fd::name_of(schedule), name_of(pass));
      table.add(name + "predicted busiest/mean", busiest_over_mean(seconds));
      table.add(name + "predicted ms", simulation.seconds() * 1e3);
      table.add(name + "bytes/zigzag's without documents",
                static_cast<double>(simulation.bytes_sent()) /
                    static_cast<double>(std::max<std::int64_t>(blind.bytes_sent(), 1)));
    }
  }
}

void list_steps(const fd::Rehearsal& rehearsal, const fd::Simulation& simulation, int ranks,
                fd::Pass pass) {
  for (int rank = 0; rank < ranks; ++rank) {
    fmt::print("{} {}, measured/predicted:", name_of(pass), rank);
    int index = 0;
    for (const fd::StepRecord& step : rehearsal.plan(rank).steps(pass)) {
      fmt::print(" | {:.0f}/{:.0f}", step.compute_seconds * 1e6,
                 simulation.steps(rank)[index].compute_seconds * 1e6);
      for (const std::string& action : simulation.describe(rank, index++)) {
        if (action.starts_with("compute")) fmt::print("{}", action.substr(action.find(' ')));
      }
    }
    fmt::print("\n");
  }
}

void measure(const flashjit::Engine& engine, const Settings& settings, const Workload& workload,
             const Documents& documents, const flashjit::Shape& shape, int ranks, Table& table) {
  const std::array<double, 2> undivided = time_undivided(engine, settings, workload, shape);
  for (const fd::Schedule schedule : settings.schedules) {
    for (const std::int64_t margin : settings.margins) {
      const fd::Options options{.schedule = schedule,
                                .overlap = false,
                                .plan = {.backward = true, .sm_margin = static_cast<int>(margin)},
                                .cu_seqlens = documents.tensor(),
                                .ulysses_degree = static_cast<int>(settings.ulysses_degree)};
      const fd::Rehearsal rehearsal(engine, settings.variant, shape, ranks, options);
      for (const fd::Pass pass : kPasses) {
        const std::vector<double> seconds = time_ranks(settings, workload, rehearsal, ranks, pass);
        if (settings.lists_steps)
          list_steps(rehearsal, {settings.variant, shape, ranks, pass, options}, ranks, pass);
        const std::string name =
            fmt::format("{} {}, margin {}, ", fd::name_of(schedule), name_of(pass), margin);
        table.add(name + "busiest/mean", busiest_over_mean(seconds));
        table.add(name + "all/undivided",
                  sum(seconds) / undivided.at(static_cast<std::size_t>(pass)));
      }
    }
  }
}

}  // namespace

Documents::Documents(std::int64_t length, std::int64_t seed) : boundaries{0} {
  std::mt19937_64 generator(seed);
  std::lognormal_distribution<double> lengths(8, 1.5);
  while (boundaries.back() < length) {
    const double end = boundaries.back() + 64 + std::floor(lengths(generator));
    boundaries.push_back(static_cast<int>(std::min(end, static_cast<double>(length))));
  }
}

void run_documents(const Settings& settings) {
  std::optional<flashjit::Engine> engine;
  if (!settings.predicts) engine.emplace();
  for (const std::int64_t kv_heads : settings.kv_heads) {
    for (const std::int64_t length : settings.lengths) {
      flashjit::Shape shape{1, settings.heads, kv_heads, length, length};
      std::optional<Workload> workload;
      if (engine) workload.emplace(*engine, settings.variant, shape);
      for (const std::int64_t ranks : settings.ranks) {
        fmt::print("\n{}: length {}, {}/{} heads, {} ranks, {} seeds\n",
                   engine ? engine->device_name() : "the cost model", length, shape.heads, kv_heads,
                   ranks, settings.seeds);
        Table table;
        for (std::int64_t seed = 0; seed < settings.seeds; ++seed) {
          const Documents documents(length, seed);
          shape.batch = documents.count();
          if (engine && workload) {
            workload->pack(*engine, documents);
            measure(*engine, settings, *workload, documents, shape, static_cast<int>(ranks), table);
          } else {
            predict(settings, documents, shape, static_cast<int>(ranks), table);
          }
        }
        table.print();
      }
    }
  }
}

}  // namespace bench
