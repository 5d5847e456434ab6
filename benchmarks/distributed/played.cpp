// The ranks take turns on one device, so each one's kernels are timed alone. Messages are copies
// within the device, and their time is left out.
#include <algorithm>
#include <cstdio>
#include <limits>
#include <numeric>

#include <fmt/core.h>

#include "flashjit/error.hpp"
#include "workload.hpp"

namespace bench {
namespace {

class Stage {
 public:
  Stage(const flashjit::Engine& engine, const Settings& settings, const flashjit::Shape& shape)
      : engine_(engine),
        settings_(settings),
        shape_(shape),
        workload_(engine, settings.variant, shape) {}

  void print_undivided() {
    undivided_ = time_undivided(engine_, settings_, workload_, shape_);
    const std::size_t workspace =
        engine_.plan(settings_.variant, shape_, {.backward = true}).workspace_bytes();
    for (const fd::Pass pass : kPasses) {
      const double best = undivided_.at(static_cast<std::size_t>(pass));
      const double flops = fd::Simulation(settings_.variant, shape_, 1, pass).flops(0);
      fmt::print("undivided {:<8} {:.2f} ms, {:.1f} TFLOP/s, {:.0f} MiB\n", name_of(pass),
                 best * 1e3, flops / best * 1e-12,
                 static_cast<double>(workload_.bytes() + workspace) / kMebibyte);
    }
    fmt::print(
        "ranks schedule margin pass       all ms /undivided busiest/mean MiB/rank sent MiB  each "
        "rank's ms\n");
  }

  void print_ranks(int ranks, fd::Schedule schedule, int margin) const {
    const fd::Rehearsal rehearsal(engine_, settings_.variant, shape_, ranks,
                                  {.schedule = schedule,
                                   .overlap = false,
                                   .plan = {.backward = true, .sm_margin = margin},
                                   .ulysses_degree = static_cast<int>(settings_.ulysses_degree)});
    for (const fd::Pass pass : kPasses) {
      const std::vector<double> seconds = time_ranks(settings_, workload_, rehearsal, ranks, pass);
      std::size_t memory = 0;
      std::int64_t sent = 0;
      std::string each;
      for (int rank = 0; rank < ranks; ++rank) {
        memory = std::max(memory,
                          workload_.bytes() / ranks + rehearsal.plan(rank).workspace_bytes(pass));
        sent += Totals(rehearsal.plan(rank).steps(pass)).bytes_sent;
        each += fmt::format(" {:.2f}", seconds[rank] * 1e3);
      }
      fmt::print("{:>5} {:<8} {:>6} {:<8} {:>8.2f} {:>10.3f} {:>12.3f} {:>8.0f} {:>8.0f} {}\n",
                 ranks, fd::name_of(rehearsal.plan(0).schedule()), margin, name_of(pass),
                 sum(seconds) * 1e3, sum(seconds) / undivided_.at(static_cast<std::size_t>(pass)),
                 busiest_over_mean(seconds), static_cast<double>(memory) / kMebibyte,
                 static_cast<double>(sent) / kMebibyte, each);
      std::fflush(stdout);
    }
  }

 private:
  const flashjit::Engine& engine_;
  const Settings& settings_;
  flashjit::Shape shape_;
  Workload workload_;
  std::array<double, 2> undivided_{};  ///< seconds, by Pass
};

void play_shape(const flashjit::Engine& engine, const Settings& settings,
                const flashjit::Shape& shape) {
  print_heading(engine, shape);
  Stage stage(engine, settings, shape);
  stage.print_undivided();
  for (const std::int64_t ranks : settings.ranks) {
    for (const fd::Schedule schedule : settings.schedules) {
      for (const std::int64_t margin : settings.margins) {
        try {
          stage.print_ranks(static_cast<int>(ranks), schedule, static_cast<int>(margin));
        } catch (const flashjit::PlatformError& error) {
          // One device must hold the memory of all ranks.
          if (std::string_view(error.what()).find("OUT_OF_MEMORY") == std::string_view::npos) throw;
          fmt::print("{:>5} {:<8} {:>6} does not fit on one device\n", ranks, fd::name_of(schedule),
                     margin);
        }
      }
    }
  }
}

}  // namespace

double sum(const std::vector<double>& values) {
  return std::accumulate(values.begin(), values.end(), 0.0);
}

double busiest_over_mean(const std::vector<double>& seconds) {
  return std::ranges::max(seconds) * static_cast<double>(seconds.size()) / sum(seconds);
}

std::array<double, 2> time_undivided(const flashjit::Engine& engine, const Settings& settings,
                                     const Workload& workload, const flashjit::Shape& shape) {
  const flashjit::Plan plan = engine.plan(settings.variant, shape, {.backward = true});
  const flashjit::Buffer workspace = engine.allocate(plan.workspace_bytes());
  std::array<double, 2> seconds{};
  for (const fd::Pass pass : kPasses) {
    double& best = seconds.at(static_cast<std::size_t>(pass)) =
        std::numeric_limits<double>::infinity();
    // The first run heats the device to the clock rate that all later ones get.
    workload.run(plan, pass, workspace);
    for (int repeat = 0; repeat < settings.repeats; ++repeat) {
      best = std::min(best, engine.time([&] { workload.run(plan, pass, workspace); }));
    }
  }
  return seconds;
}

std::vector<double> time_ranks(const Settings& settings, const Workload& workload,
                               const fd::Rehearsal& rehearsal, int ranks, fd::Pass pass) {
  // Each rank's own fastest, or the one that met the lowest clock rate would seem the busiest.
  std::vector<double> best(ranks, std::numeric_limits<double>::infinity());
  for (int repeat = 0; repeat < settings.repeats; ++repeat) {
    workload.run(rehearsal, pass);
    for (int rank = 0; rank < ranks; ++rank)
      best[rank] = std::min(best[rank], Totals(rehearsal.plan(rank).steps(pass)).kernel_seconds);
  }
  return best;
}

void play(const flashjit::Engine& engine, const Settings& settings) {
  for (const std::int64_t kv_heads : settings.kv_heads) {
    for (const std::int64_t length : settings.lengths)
      play_shape(engine, settings, {1, settings.heads, kv_heads, length, length});
  }
}

}  // namespace bench
