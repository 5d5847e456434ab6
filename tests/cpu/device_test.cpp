// What is particular to the CPU; tests/attention judges its results like any other device's.
#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <atomic>
#include <cstdlib>
#include <stdexcept>
#include <thread>
#include <vector>

#include <doctest/doctest.h>

#include "flashjit/dsl.hpp"
#include "flashjit/error.hpp"
#include "runtime/cpu/module.hpp"
#include "support/file.hpp"
#include "support/thread_pool.hpp"
#include "tests/support/problem.hpp"

namespace flashjit::test {
namespace {

using detail::ThreadPool;

Engine cpu(int threads) { return Engine({.device = DeviceKind::cpu, .cpu_threads = threads}); }

Variant small() { return Variant().dtype(fp32).head_dim(24).value_head_dim(8); }

/// Uses every compiled function.
Variant rich() {
  using namespace dsl;
  const Expr relative = input<float>("table", 2)(head, clamp(q - kv, -20, 20));
  return small()
      .layout(Layout::thd)
      .mask(window(300, 5))
      .score(softcap(4.0) + relative)
      .sinks(true)
      .dropout(0.2);
}

std::map<std::string, std::vector<double>> run_rich(int threads, const PlanOptions& options,
                                                    bool verify = false) {
  const Engine engine = cpu(threads);
  Problem problem(rich(), {.heads = 4, .kv_heads = 2, .cu_seqlens_q = {0, 3, 90, 620}}, engine);
  problem.options() = options;
  problem.input("table", {4, 41});
  problem.differentiate("table");
  if (verify) {
    problem.verify();
  } else {
    problem.forward();
    problem.backward();
  }
  std::map<std::string, std::vector<double>> results;
  for (const auto& [name, array] : problem.results()) results[name] = array.values();
  return results;
}

/// Whether `count` tasks were all running at one moment.
bool tasks_meet(ThreadPool& pool, int count) {
  std::atomic<int> arrived = 0;
  std::atomic<bool> met = true;
  pool.run(count, [&](std::int64_t, int) {
    ++arrived;
    for (int waits = 0; arrived < count && waits < 30'000; ++waits) usleep(1000);
    if (arrived < count) met = false;
  });
  return met;
}

TEST_CASE("deterministic results have the same bits on any number of threads") {
  const PlanOptions options{.backward = true, .deterministic = true};
  const auto alone = run_rich(1, options, true);
  for (const int threads : {2, 7}) CHECK((run_rich(threads, options) == alone));
}

TEST_CASE("both forms of the backward pass give the same bits for q, k and v") {
  const auto fused = run_rich(3, {.backward = true, .backward_form = BackwardForm::fused}, true);
  const auto split = run_rich(3, {.backward = true, .backward_form = BackwardForm::split}, true);
  for (const char* name : {"dq", "dk", "dv", "dsinks"}) CHECK((fused.at(name) == split.at(name)));
}

TEST_CASE("the code for every vector width is right") {
  for (const int lanes : {4, 8, 16}) {
    CAPTURE(lanes);
    run_rich(2, {.backward = true, .config = {{"lanes", lanes}}}, true);
  }
}

TEST_CASE("large fp32 scores of long vectors meet the accuracy rule") {
  const Engine engine = cpu(2);
  for (std::uint64_t seed = 1; seed <= 5; ++seed) {
    const Variant variant = Variant().dtype(fp32).head_dim(256).scale(1.3);
    Problem(variant, {.heads = 2, .seq_q = 150, .seed = seed}, engine).verify();
  }
}

TEST_CASE("keys in tiles that the mask rules out are never read") {
  using namespace dsl;
  constexpr int kSeen = 128;
  constexpr int kKeys = 2300;
  const Input ids = input<int>("ids");
  const Input dense = input<bool>("dense", 2);
  const Engine engine = cpu(2);
  for (const Expr& mask : {kv < kSeen, ids(q) == ids(kv), dense(q, kv), (q ^ kv) < kSeen}) {
    CAPTURE(mask.str());
    Problem problem(small().mask(mask), {.seq_q = 70, .seq_k = kKeys}, engine);
    for (const Input& used : problem.variant.inputs()) {
      if (used.name() == "ids") {
        problem.input("ids", {kKeys}).generate([](const Extents& at) { return at[0] / kSeen; });
      } else {
        problem.input("dense", {70, kKeys}).generate([](const Extents& at) {
          return at[1] < kSeen;
        });
      }
    }
    const check::Reference reference = problem.reference();
    problem.k.slice(1, kSeen, kKeys - kSeen).poison();
    problem.v.slice(1, kSeen, kKeys - kSeen).poison();
    problem.forward();
    problem.backward();
    problem.check_results(reference);
  }
}

TEST_CASE("variants with equal expressions share their code between engines") {
  const Shape shape{.seq_q = 10};
  const Engine first = cpu(1);
  (void)first.plan(small().mask("(q + kv) % 977 != 0"), shape);
  CHECK(first.cache_statistics().compiled >= 1);

  const Engine second = cpu(2);
  (void)second.plan(Variant().mask("(q + kv) % 977 != 0"), shape);
  CHECK(second.cache_statistics().compiled == 0);
  CHECK(second.cache_statistics().from_memory == 2);
  (void)second.plan(Variant().mask("(q + kv) % 978 != 0"), shape);
  CHECK(second.cache_statistics().compiled == 1);
}

template <class Action>
std::string refusal(const Action& action) {
  try {
    action();
  } catch (const InvalidArgument& error) {
    return error.what();
  }
  return "accepted";
}

TEST_CASE("options that mean nothing on the CPU are refused by name") {
  const auto plan = [](const PlanOptions& options) {
    return refusal([&] { (void)cpu(1).plan(small(), {.seq_q = 10}, options); });
  };
  CHECK(plan({.sm_margin = 8}).starts_with("sm_margin is 8"));
  CHECK(plan({.config = {{"stages", 2}}}).starts_with("config 'stages'"));
  CHECK(plan({.config = {{"lanes", 5}}}) == "config 'lanes' is 5; it must be 4, 8 or 16");
}

TEST_CASE("bad cu_seqlens are refused by name in both passes") {
  const Engine engine = cpu(1);
  Problem problem(small().layout(Layout::thd),
                  {.cu_seqlens_q = {0, 4, 9}, .cu_seqlens_k = {0, 5, 9}}, engine);
  problem.forward();
  const std::map<std::string, std::vector<double>> cases{{"cu_seqlens_k[0] is -1", {-1, 4, 9}},
                                                         {"cu_seqlens_k[2] is 3", {0, 4, 3}},
                                                         {"cu_seqlens_k[2] is 10", {0, 4, 10}}};
  for (const auto& [message, offsets] : cases) {
    problem.cu_seqlens_k.set(offsets);
    CHECK(refusal([&] { problem.backward(); }).starts_with(message));
    CHECK(refusal([&] { problem.forward(); }).starts_with(message));
  }
}

TEST_CASE("a pool runs each task once for callers on many threads") {
  constexpr int kTasks = 500;
  ThreadPool pool(3);
  std::atomic<int> faults = 0;
  const auto call = [&] {
    for (int round = 0; round < 20; ++round) {
      std::array<std::atomic<int>, kTasks> runs{};
      std::array<std::atomic<bool>, 3> busy{};
      pool.run(kTasks, [&](std::int64_t task, int worker) {
        faults += busy.at(worker).exchange(true) ? 1 : 0;
        ++runs.at(task);
        busy.at(worker) = false;
      });
      for (const std::atomic<int>& count : runs) faults += count != 1 ? 1 : 0;
    }
  };
  std::vector<std::jthread> callers(4);
  for (std::jthread& caller : callers) caller = std::jthread(call);
  callers.clear();
  CHECK(faults == 0);
}

TEST_CASE("a task's exception reaches the caller, and the pool goes on") {
  ThreadPool pool(2);
  CHECK_THROWS_WITH(pool.run(9, [](std::int64_t, int) { throw std::runtime_error("no"); }), "no");
  CHECK(tasks_meet(pool, 2));
}

TEST_CASE("the child of a fork has threads of its own") {
  ThreadPool pool(3);
  REQUIRE(tasks_meet(pool, 3));
  const pid_t child = fork();
  if (child == 0) _exit(tasks_meet(pool, 3) ? 0 : 1);
  int status = -1;
  REQUIRE(waitpid(child, &status, 0) == child);
  CHECK(status == 0);
}

TEST_CASE("a missing or damaged LLVM module is reported with its remedy") {
  const detail::CpuModule& found = detail::cpu_module();
  REQUIRE_MESSAGE(found.jit != nullptr, found.problem);
  CHECK(std::stoi(found.jit->llvm_version) >= 15);

  std::string folder = detail::parent_of(found.path) + "/empty-XXXXXX";
  REQUIRE(mkdtemp(folder.data()) != nullptr);
  const std::string path = folder + "/libflashjit_llvm.so";
  const detail::CpuModule missing = detail::load_cpu_module({&folder, 1});
  detail::replace_file(path, std::array{std::string_view("not a library")});
  const detail::CpuModule damaged = detail::load_cpu_module({&folder, 1});
  unlink(path.c_str());
  rmdir(folder.c_str());

  CHECK(missing.problem.starts_with("there is no libflashjit_llvm.so in " + folder));
  CHECK(damaged.problem.starts_with("cannot load " + path));
  for (const detail::CpuModule& module : {missing, damaged}) {
    CHECK(module.jit == nullptr);
    CHECK(module.problem.ends_with("Install LLVM (llvm-19-dev) and build flashjit again"));
  }
}

}  // namespace
}  // namespace flashjit::test
