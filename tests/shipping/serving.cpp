// Engines on a GPU or in the harness. ctest and scripts/test-shipping run these suites by name.
#include <algorithm>
#include <cmath>
#include <cstdlib>
#include <random>

#include <doctest/doctest.h>

#include "flashjit/flashjit.hpp"
#include "flashjit/tune.hpp"
#include "runtime/api/plan_state.hpp"
#include "runtime/cuda/driver_gpu.hpp"
#include "runtime/tuning/choices.hpp"
#include "support/environment.hpp"
#include "tests/cache/sandbox.hpp"
#include "tests/support/decoding.hpp"
#include "tests/support/problem.hpp"

namespace flashjit::test {
namespace {

using doctest::Contains;
using Int = std::int64_t;

/// A new object each time, as a model's code makes it at each step.
Variant causal_variant() { return Variant().head_dim(64).mask(dsl::causal()); }

void* current_context() {
  void* context = nullptr;
  detail::cuda::driver().context_current(&context);
  return context;
}

/// One call of each pass on zeros, where the log-sum-exp is the log of the number of keys seen.
class Counter {
 public:
  explicit Counter(Int max_tokens) {
    const std::vector<char> zeros(max_tokens * kHeads * kDim * 2);
    for (Buffer& buffer : buffers_) {
      buffer = engine().allocate(zeros.size());
      buffer.upload(zeros.data(), zeros.size());
    }
  }

  void train(Int batch, Int length) {
    const Plan plan =
        engine().plan(causal_variant(), {batch, kHeads, 1, length}, {.backward = true});
    const Buffer workspace = engine().allocate(plan.workspace_bytes());
    const auto rows = [&](int i, Int heads) { return view(i, {batch, length, heads, kDim}); };
    const Tensor q = rows(0, kHeads), k = rows(0, 1), out = rows(1, kHeads);
    const Tensor lse(buffers_[2].data(), fp32, {batch, kHeads, length});
    plan.forward({q, k, k, out, lse}, workspace);
    plan.backward({q, k, k, out, lse, q, {}, rows(3, kHeads), rows(4, 1), rows(5, 1)}, workspace);
    check_last(lse, length);
  }

  void decode(Int batch, Int queries, Int keys) {
    const Plan plan = engine().plan(causal_variant(), {batch, kHeads, 1, queries, keys},
                                    {.forward = false, .decode = true});
    const Buffer workspace = engine().allocate(plan.workspace_bytes());
    const Tensor k = view(0, {batch, keys, 1, kDim});
    const Tensor lse(buffers_[2].data(), fp32, {batch, kHeads, queries});
    plan.decode({view(0, {batch, queries, kHeads, kDim}),
                 {k, k},
                 view(1, {batch, queries, kHeads, kDim}),
                 lse},
                workspace);
    check_last(lse, keys);
  }

 private:
  static constexpr Int kHeads = 4;
  static constexpr Int kDim = 64;

  [[nodiscard]] Tensor view(int i, std::initializer_list<Int> shape) const {
    return {buffers_[i].data(), bf16, shape};
  }
  void check_last(const Tensor& lse, Int keys) const {
    float last = 0;
    engine().synchronize();
    buffers_[2].download(&last, sizeof last, (lse.num_elements() - 1) * sizeof last);
    REQUIRE(std::abs(last - std::log(static_cast<double>(keys))) < 1e-4);
  }

  std::array<Buffer, 6> buffers_;
};

TEST_SUITE("gpu" * doctest::skip()) {
  TEST_CASE("calls that differ in one thing each give their own result, in either order") {
    const Variant base = Variant().head_dim(32).mask("window(9, 0) && kv != 3");
    std::vector<std::pair<Variant, Memory>> calls{
        {base, Memory::contiguous},
        {base.scale(0.5), Memory::contiguous},
        {base.dtype(fp16), Memory::contiguous},
        {base, Memory::padded},
        {base.mask("window(10, 0) && kv != 3"), Memory::contiguous},
        {base.mask("window(9, 0) && kv != 4"), Memory::contiguous}};
    for (int order = 0; order < 2; ++order) {
      const Engine fresh({.device = engine().device()});
      for (const auto& [variant, memory] : calls) {
        Problem(variant, {.seq_q = 40, .backward = false, .memory = memory}, fresh).verify();
      }
      std::ranges::reverse(calls);
    }
  }

  TEST_CASE("a thousand plans of random shapes take at most three forward kernels") {
    const Engine fresh({.device = engine().device()});
    std::mt19937 random(1);
    for (int step = 0; step < 1000; ++step) {
      const Int length = 1 + random() % (2U << random() % 17);
      (void)fresh.plan(causal_variant(), {Int(1 + random() % 64), 8, 2, length});
    }
    CHECK(fresh.cache_statistics().compiled + fresh.cache_statistics().from_disk <= 3);
  }

  TEST_CASE("a plan runs on its own GPU whichever is current, and refuses another's tensors") {
    (void)engine();
    if (detail::cuda::num_cards() < 2) {
      MESSAGE("not run: this needs two GPUs");
      return;
    }
    const Engine second({.device = DeviceKind::cuda, .device_index = 1});
    const detail::DriverGpu first(0, "");
    const detail::Gpu::Scope scope(first);
    void* const callers = current_context();
    Problem here(causal_variant(), {.seq_q = 40, .backward = false}, second);
    here.verify();
    const Problem there(causal_variant(), {.seq_q = 40, .backward = false});
    ForwardArguments mixed = here.forward_arguments();
    mixed.v = there.v.device();
    for (int attempt = 0; attempt < 2; ++attempt) {
      CHECK_THROWS_WITH_AS(here.launch(mixed), Contains("v lies on GPU 0; expected it on GPU 1"),
                           InvalidArgument);
    }
    CHECK(current_context() == callers);
  }

  TEST_CASE("a plan takes a stored choice, and a forbidden compile names the entry to warm") {
    const Sandbox sandbox;
    const Engine fresh({.device = engine().device(), .cache_dir = sandbox.path()});
    const Shape shape{1, 1, 1, 40, 40};
    const PlanOptions chosen{.config = {{"forward.tile_keys", 32}}};
    detail::store_choices(
        detail::tuning_path(sandbox.path()),
        {{fresh.device_name(), "sm_90a", {causal_variant(), chosen}, shape, 1, 2}});
    Problem problem(causal_variant(), {.seq_q = 40, .backward = false}, fresh);
    problem.verify();
    CHECK(detail::state_of(problem.plan()).options.config == chosen.config);

    setenv("FLASHJIT_NO_COMPILE", "1", 1);
    CHECK_THROWS_WITH_AS(
        (void)fresh.plan(Variant().head_dim(24), shape, {.backward = true}),
        Contains(R"({"dtype":"bf16","head_dim":24,"passes":["forward","backward"]})"),
        PlatformError);
    unsetenv("FLASHJIT_NO_COMPILE");
  }

  TEST_CASE(
      "the tuner stores nothing without time to search, and stops at a default that is wrong") {
    Problem problem(causal_variant(), {.seq_q = 40, .backward = false});
    problem.upload();
    const auto run = [&](const TuneOptions& options) {
      return tune(engine(), problem.variant, {.seq_q = 40}, {}, problem.forward_arguments(),
                  options);
    };
    const TuneReport report = run({.seconds = 1e-3});
    CHECK_FALSE(report.stored);
    CHECK(report.untried > 5);
    CHECK(report.after.options.config == report.before.options.config);
    CHECK_THROWS_WITH(run({.verify = [](const PlanOptions&) { return false; }}),
                      Contains("the default configuration fails"));
  }
}

// Its cache has been warmed for `causal_variant` and all three passes.
TEST_SUITE("warmed" * doctest::skip()) {
  TEST_CASE("a warmed cache serves all passes at random lengths with no compile") {
    // The harness is slow, so a trial of the script there asks for less.
    const bool brief = detail::environment_flag("FLASHJIT_TEST_BRIEF");
    const int bits = brief ? 7 : 15;
    Counter counter(Int{4} << bits);
    std::mt19937 random(2);
    const auto up_to = [&](int most) -> Int { return 1 + random() % (2U << random() % most); };
    for (int step = 0; step < (brief ? 5 : 1000); ++step) {
      counter.train(up_to(2), up_to(bits));
      const Int keys = up_to(bits);
      counter.decode(up_to(2), std::min(keys, up_to(6)), keys);
    }
    Problem(causal_variant(), {.heads = 2, .kv_heads = 1, .seq_q = 211}).verify();
    Decoding(causal_variant(), {.heads = 4, .lengths = {300, 17}, .fresh = {1}, .page_size = 16})
        .verify();
    CHECK(engine().cache_statistics().compiled == 0);
    MESSAGE("kernels read from the disk: ", engine().cache_statistics().from_disk);
  }
}

}  // namespace
}  // namespace flashjit::test
