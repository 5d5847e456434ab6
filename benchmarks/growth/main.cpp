// Prints how time and memory grow at ten times the length, the batch and the number of cached
// kernels, beside how the job itself grows. It takes the GPU if there is one, else the CPU.
#include <malloc.h>
#include <unistd.h>

#include <algorithm>
#include <ctime>
#include <filesystem>
#include <future>

#include <fmt/core.h>

#include "../distributed/workload.hpp"
#include "flashjit/cache.hpp"
#include "flashjit/flashjit.hpp"

namespace {

using namespace flashjit;
namespace fs = std::filesystem;
using Int = std::int64_t;

struct Cost {
  double seconds, bytes;
};

double least_of(int runs, const std::function<double()>& measure) {
  double least = measure();
  while (--runs > 0) least = std::min(least, measure());
  return least;
}

/// Of all threads. Unlike the wall's time, it does not depend on what else the machine is doing.
double processor_seconds(const std::function<void()>& work) {
  const std::clock_t start = std::clock();
  work();
  return static_cast<double>(std::clock() - start) / CLOCKS_PER_SEC;
}

void print_row(const std::string& label, double job, const Cost& usual, const Cost& larger) {
  const double memory = usual.bytes > 0 ? larger.bytes / usual.bytes : 1;
  fmt::print("{:<44}{:>6.0f}{:>8.1f}{:>8.1f}{:>12.3f}{:>12.1f}\n", label, job,
             larger.seconds / usual.seconds, memory, larger.seconds * 1e3, larger.bytes / 0x1p20);
  std::fflush(stdout);
}

struct Job {
  std::string name;
  const char* mask;
  PlanOptions options;
  double growth_with_length;
};

/// The time of the job's last pass, and its workspace.
Cost cost_of(const Engine& engine, const Job& job, const Shape& s) {
  const Plan plan = engine.plan(Variant().mask(job.mask), s, job.options);
  bench::Workload workload(engine, plan.variant(), s);
  const ForwardArguments& call = workload.forward;
  const Buffer workspace = engine.allocate(plan.workspace_bytes());
  const Buffer documents = engine.allocate(4 * s.seq_k);
  if (!plan.variant().inputs().empty()) {
    std::vector<int> ids(s.seq_k);
    for (int token = 0; token < s.seq_k; ++token) ids[token] = token / 400;
    documents.upload(ids.data(), documents.bytes());
    workload.forward.inputs = {{"ids", Tensor(documents.data(), DType::int32, {s.seq_k})}};
    workload.backward.inputs = call.inputs;
  }

  std::function<void()> work = [&] { plan.forward(call, workspace); };
  if (job.options.backward) {
    work();
    work = [&] { plan.backward(workload.backward, workspace); };
  } else if (job.options.decode) {
    work = [&] {
      plan.decode({.q = call.q, .cache = {call.k, call.v}, .out = call.out}, workspace);
    };
  }
  const bool on_gpu = engine.device() == DeviceKind::cuda;
  const auto measure = [&] { return on_gpu ? engine.time(work) : processor_seconds(work); };
  return {least_of(3, measure), static_cast<double>(workspace.bytes())};
}

void grow_problems(const Engine& engine) {
  const PlanOptions backward{.backward = true};
  const char* documents = "causal && ids[q] == ids[kv]";
  const std::vector<Job> jobs{
      {"causal, forward", "causal", {}, 100},
      {"causal, backward", "causal", backward, 100},
      {"causal, deterministic", "causal", {.backward = true, .deterministic = true}, 100},
      {"window of 128, forward", "window(127, 0)", {}, 10},
      {"window of 128, backward", "window(127, 0)", backward, 10},
      {"documents of 400, forward", documents, {}, 10},
      {"documents of 400, backward", documents, backward, 10},
      {"decoding", "causal", {.forward = false, .decode = true}, 10}};
  const auto shape = [&](const Job& job, Int longer, Int wider) {
    Shape s = engine.device() == DeviceKind::cuda ? Shape{2, 8, 2, 8192} : Shape{1, 2, 2, 800};
    s.seq_k = s.seq_q * longer;
    s.seq_q = job.options.decode ? 1 : s.seq_k;
    s.batch *= wider * (job.options.decode ? 8 : 1);
    return s;
  };
  {
    std::vector<std::future<Plan>> compiles;
    for (const Job& job : jobs) {
      for (const Shape& s : {shape(job, 1, 1), shape(job, 10, 1)}) {
        compiles.push_back(
            std::async([&, s] { return engine.plan(Variant().mask(job.mask), s, job.options); }));
      }
    }
  }
  for (const Job& job : jobs) {
    const Cost usual = cost_of(engine, job, shape(job, 1, 1));
    print_row(job.name + ": length", job.growth_with_length, usual,
              cost_of(engine, job, shape(job, 10, 1)));
    print_row(job.name + ": batch", 10, usual, cost_of(engine, job, shape(job, 1, 10)));
  }
}

/// The time of `work`, and the heap that its result holds.
template <class Work>
Cost host_cost(Work work) {
  const auto heap = [] { return static_cast<double>(mallinfo2().uordblks + mallinfo2().hblkhd); };
  double bytes = 0;
  const double seconds = least_of(5, [&] {
    const double before = heap();
    decltype(work()) result;
    const double taken = processor_seconds([&] { result = work(); });
    bytes = heap() - before;
    return taken;
  });
  return {seconds, bytes};
}

/// Links to one real kernel stand in for the others, which would take an hour to compile.
void grow_cache(const fs::path& folder) {
  const auto warm_one = [&](int head_dim) {
    const std::string manifest = fmt::format(R"({{"variants": [{{"head_dim": {}}}]}})", head_dim);
    return warm(manifest, {.cache_dir = folder, .architectures = {"sm_90a"}});
  };
  warm_one(64);
  const fs::path real = folder / "kernels-v1" / inspect_cache(folder).kernels.at(0).key;
  std::vector<Cost> finding, listing;
  int count = 0;
  for (const int kernels : {200, 2000}) {
    for (; count < kernels; ++count) {
      fs::create_hard_link(real, real.parent_path() / fmt::format("{:032x}", count));
    }
    finding.push_back({host_cost([&] { return warm_one(64); }).seconds, 0});
    listing.push_back(host_cost([&] { return inspect_cache(folder); }));
  }
  print_row("cache of 2000: finding a variant's kernels", 1, finding[0], finding[1]);
  print_row("cache of 2000: reading and listing all", 10, listing[0], listing[1]);
}

}  // namespace

int main(int count, char** /*words*/) {
  if (count > 1) {
    fmt::print(stderr, "bench_growth takes no arguments\n");
    return 2;
  }
  const fs::path folder = fs::temp_directory_path() / fmt::format("flashjit-growth-{}", getpid());
  int status = 0;
  try {
    const Engine engine;
    fmt::print("{:<44}{:>22}{:>24}\n{:<44}{:>6}{:>8}{:>8}{:>12}{:>12}\n", engine.device_name(),
               "growth at ten times", "the larger case", "", "job", "time", "memory", "ms", "MiB");
    grow_problems(engine);
    if (!fs::create_directory(folder)) throw PlatformError(folder.string() + " exists already");
    const std::unique_ptr<const fs::path, void (*)(const fs::path*)> remover(
        &folder, [](const fs::path* path) { fs::remove_all(*path); });
    grow_cache(folder);
  } catch (const std::exception& error) {
    fmt::print(stderr, "bench_growth: {}\n", error.what());
    status = 1;
  }
  return status;
}
