// Many calls leak nothing, and workspaces grow no faster than the job.
#include <vector>

#include <doctest/doctest.h>
#include <fmt/core.h>

#include "flashjit/flashjit.hpp"
#include "support/environment.hpp"
#include "tests/soak/meters.hpp"
#include "tests/support/decoding.hpp"
#include "tests/support/random.hpp"
#include "tests/support/ranks.hpp"

namespace flashjit::test {
namespace {

Variant documents() { return Variant().head_dim(64).mask("causal && ids[q] == ids[kv]"); }

int num_calls() {
  const std::string given = detail::environment("FLASHJIT_TEST_CALLS");
  return !given.empty() ? std::stoi(given) : on_gpu() ? 100000 : 10000;
}

/// What a server does all day, on parts of one training problem and one cache.
class Traffic {
 public:
  Traffic()
      : training_(documents(), {.batch = 3, .heads = 4, .kv_heads = 2, .seq_q = longest_}),
        serving_(documents(), {.heads = 4,
                               .kv_heads = 2,
                               .lengths = {longest_ - 4, 1, longest_ / 2},
                               .queries = {4},
                               .fresh = {4},
                               .page_size = 4}) {
    training_.input("ids", {longest_}).fill(0);
    serving_.input("ids", {longest_}).fill(0);
    training_.forward();
    serving_.upload();
  }

  void run(int calls) {
    for (int call = 0; call < calls; ++call) {
      if (call % 100 == 0) plan_anew();
      if (call % 100 == 1) be_refused();
      if (call % 2000 == 2) distribute();
      call % 3 == 2 ? decode() : train(call % 3 == 1);
    }
  }

  /// It has all been real work, and has left the plans and the device in order.
  void verify() {
    training_.verify();
    serving_.verify();
  }

 private:
  void plan_anew() {
    training_.options();
    serving_.options();
    // Another shape, which nothing may remember.
    const Plan other =
        engine().plan(documents(), {random_.between(1, 3), 4, 2, random_.between(1, longest_)});
    const std::size_t bytes =
        std::max(training_.plan().workspace_bytes(), serving_.plan().workspace_bytes());
    engine().synchronize();
    workspace_ = engine().allocate(bytes + other.workspace_bytes());
  }

  void be_refused() {
    ForwardArguments wrong = training_.forward_arguments();
    wrong.k = wrong.k.slice(3, 0, 8);
    CHECK_THROWS_AS(training_.plan().forward(wrong, workspace_), InvalidArgument);
  }

  void distribute() {
    const auto schedule = distributed::Schedule::zigzag;
    plan_ranks(training_, 2, {.schedule = schedule}).forward(training_.forward_arguments());
  }

  void train(bool backward) {
    const int batch = random_.between(1, 3);
    const int queries = random_.between(1, longest_);
    const int keys = random_.between(1, longest_);
    const auto cut = [&](int axis, int rows, std::initializer_list<Tensor*> tensors) {
      for (Tensor* tensor : tensors) *tensor = tensor->slice(0, 0, batch).slice(axis, 0, rows);
    };
    const auto cut_shared = [&](auto& call) {
      cut(1, queries, {&call.q, &call.out});
      cut(1, keys, {&call.k, &call.v});
      cut(2, queries, {&call.lse});
    };
    if (backward) {
      BackwardArguments call = training_.backward_arguments();
      cut_shared(call);
      cut(1, queries, {&call.dout, &call.dq});
      cut(1, keys, {&call.dk, &call.dv});
      training_.plan().backward(call, workspace_);
    } else {
      ForwardArguments call = training_.forward_arguments();
      cut_shared(call);
      training_.plan().forward(call, workspace_);
    }
  }

  void decode() {
    const int requests = random_.between(1, 3);
    const int queries = random_.between(1, 4);
    DecodeArguments call = serving_.arguments();
    for (Tensor* tensor : {&call.q, &call.out, &call.k_new, &call.v_new}) {
      *tensor = tensor->slice(0, 0, requests).slice(1, 0, queries);
    }
    for (Tensor* tensor : {&call.cache.lengths, &call.cache.page_table}) {
      *tensor = tensor->slice(0, 0, requests);
    }
    call.lse = {};
    serving_.plan().decode(call, workspace_);
  }

  const int longest_ = num_calls() >= 100000 && on_gpu() ? 500 : 20;
  Problem training_;
  Decoding serving_;
  Buffer workspace_;
  Random random_{1};
};

}  // namespace

TEST_CASE("calls with changing shapes leak nothing") {
  const int calls = num_calls();
  holdings();
  Traffic traffic;
  traffic.run(calls / 10);
  const Holdings before = holdings();
  traffic.run(calls);
  const Holdings after = holdings();
  fmt::print("after {} calls: {:+} bytes of heap, {:+} GPU objects, GPU bytes {}\n", calls,
             after.heap_bytes - before.heap_bytes, after.gpu_objects - before.gpu_objects,
             after.gpu_bytes ? fmt::format("{:+}", *after.gpu_bytes - before.gpu_bytes.value_or(0))
                             : "not measured");
  // The least that a call could leak is 32 bytes. The allocator's own caches count as in use.
  CHECK(after.heap_bytes - before.heap_bytes < (64 << 10) + 4 * calls);
  CHECK(after.files == before.files);
  CHECK(after.threads <= before.threads);
  CHECK(after.gpu_objects == before.gpu_objects);
  CHECK((after.gpu_bytes <= before.gpu_bytes));
  traffic.verify();
}

TEST_CASE("the meters see a leak") {
  const Holdings before = holdings();
  const Buffer on_device = engine().allocate(64 << 20);
  const std::vector<char> on_host(1 << 20);
  const Holdings after = holdings();
  CHECK(after.heap_bytes - before.heap_bytes > 1 << 19);
  CHECK(after.gpu_objects - before.gpu_objects == (on_gpu() ? 1 : 0));
  if (before.gpu_bytes) CHECK((after.gpu_bytes > before.gpu_bytes));
}

TEST_CASE("at ten times the length or the batch, a workspace is at most ten times as large") {
  const std::vector<PlanOptions> passes{{},
                                        {.backward = true},
                                        {.backward = true, .deterministic = true},
                                        {.forward = false, .decode = true}};
  for (const PlanOptions& options : passes) {
    const auto bytes = [&](std::int64_t batch, std::int64_t length) {
      const Shape shape{batch, 32, 8, options.decode ? 1 : length, length};
      return engine().plan(documents(), shape, options).workspace_bytes();
    };
    CAPTURE(&options - passes.data());
    CHECK(bytes(16, 163840) <= 10 * bytes(16, 16384));
    CHECK(bytes(160, 16384) <= 10 * bytes(16, 16384));
  }
}

}  // namespace flashjit::test
