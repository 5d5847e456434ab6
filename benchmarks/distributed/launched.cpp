#include <algorithm>
#include <bit>
#include <chrono>
#include <cstdio>

#include <fmt/core.h>

#include "workload.hpp"

namespace bench {
namespace {

struct Figures {
  double seconds = 0;
  double wait_seconds = 0;
  double mebibytes_sent = 0;
  double mebibytes_held = 0;
  double host_seconds = 0;
};

std::vector<Figures> gather(const fd::Communicator& communicator, const Figures& own) {
  using Words = std::array<std::int64_t, sizeof(Figures) / sizeof(std::int64_t)>;
  const std::vector<std::int64_t> words = communicator.all_gather(std::bit_cast<Words>(own));
  std::vector<Figures> all;
  for (auto next = words.begin(); next != words.end(); next += std::tuple_size_v<Words>) {
    Words one{};
    std::copy_n(next, one.size(), one.begin());
    all.push_back(std::bit_cast<Figures>(one));
  }
  return all;
}

double slowest(const std::vector<Figures>& all) {
  return std::ranges::max(all, {}, &Figures::seconds).seconds;
}

void report(const fd::Simulation& simulation, fd::Pass pass, bool overlap,
            const std::vector<Figures>& all) {
  double flops = 0;
  for (int rank = 0; rank < std::ssize(all); ++rank) flops += simulation.flops(rank);
  fmt::print("{} {}, {}: {:.2f} ms, {:.1f} TFLOP/s in all; predicted {:.2f} ms\n",
             fd::name_of(simulation.schedule()), name_of(pass), overlap ? "overlapped" : "sync",
             slowest(all) * 1e3, flops / slowest(all) * 1e-12, simulation.seconds() * 1e3);
  for (int rank = 0; rank < std::ssize(all); ++rank) {
    const Figures& own = all[rank];
    fmt::print(
        "  rank {:>3}: {:>8.2f} ms {:>7.1f} TFLOP/s, waited {:>7.2f} ms, sent {:>6.0f} MiB, holds "
        "{:>6.0f} MiB, {:>4.0f} us on the host\n",
        rank, own.seconds * 1e3, simulation.flops(rank) / own.seconds * 1e-12,
        own.wait_seconds * 1e3, own.mebibytes_sent, own.mebibytes_held, own.host_seconds * 1e6);
  }
  std::fflush(stdout);
}

/// The least time until a call returns, from an idle device.
double host_seconds(const flashjit::Engine& engine, const fd::Plan& plan, const Workload& workload,
                    fd::Pass pass, flashjit::Workspace workspace, std::int64_t repeats) {
  auto least = std::chrono::duration<double>::max();
  for (int repeat = 0; repeat <= repeats; ++repeat) {
    const auto start = std::chrono::steady_clock::now();
    workload.run(plan, pass, workspace);
    least = std::min<decltype(least)>(least, std::chrono::steady_clock::now() - start);
    engine.synchronize();
  }
  return least.count();
}

void time_schedule(const flashjit::Engine& engine, const fd::Communicator& communicator,
                   const Settings& settings, flashjit::Shape shape, fd::Options options) {
  const Documents documents(shape.seq_q, 0);
  if (settings.has_documents()) {
    shape.batch = documents.count();
    options.cu_seqlens = documents.tensor();
  }
  const fd::Plan plan(communicator, settings.variant, shape, options);
  options.times_steps = false;
  const fd::Plan untimed(communicator, settings.variant, shape, options);
  std::int64_t tokens = 0;
  for (const auto& [begin, end] : plan.query_tokens()) tokens += end - begin;
  Workload workload(engine, settings.variant, {1, shape.heads, shape.kv_heads, tokens, tokens});
  if (settings.has_documents()) workload.pack(engine, documents);
  const flashjit::Buffer workspace = engine.allocate(plan.workspace_bytes());
  for (const fd::Pass pass : kPasses) {
    std::vector<Figures> best;
    const double host = host_seconds(engine, untimed, workload, pass, workspace, settings.repeats);
    // One more than asked for, since the first also waits for the ranks that are still setting up.
    for (int repeat = 0; repeat <= settings.repeats; ++repeat) {
      const double seconds = engine.time([&] { workload.run(plan, pass, workspace); });
      const Totals totals(plan.steps(pass));
      const std::vector<Figures> all = gather(
          communicator,
          {seconds, totals.wait_seconds, static_cast<double>(totals.bytes_sent) / kMebibyte,
           static_cast<double>(workload.bytes() + plan.workspace_bytes(pass)) / kMebibyte, host});
      if (best.empty() || slowest(all) < slowest(best)) best = all;
    }
    if (communicator.rank() > 0) continue;
    report({settings.variant, shape, communicator.ranks(), pass, options}, pass, options.overlap,
           best);
  }
}

}  // namespace

void run_rank(const flashjit::Engine& engine, const fd::Communicator& communicator,
              const Settings& settings) {
  for (const std::int64_t kv_heads : settings.kv_heads) {
    for (const std::int64_t length : settings.lengths) {
      const flashjit::Shape shape{1, settings.heads, kv_heads, length};
      if (communicator.rank() == 0) print_heading(engine, shape);
      for (const fd::Schedule schedule : settings.schedules) {
        for (const bool overlap : {true, false}) {
          time_schedule(engine, communicator, settings, shape,
                        {.schedule = schedule,
                         .reorder_tokens = true,
                         .overlap = overlap,
                         .plan = {.backward = true},
                         .ulysses_degree = static_cast<int>(settings.ulysses_degree)});
        }
      }
    }
  }
}

}  // namespace bench
