// What happens only when a GPU's blocks have several work items each, or too few. The sizes follow
// the number of multiprocessors.
#include <algorithm>

#include "tests/attention/common.hpp"

namespace flashjit::test {
namespace {

/// So many heads, with `items` work items each, fill this many waves and a little more.
std::int64_t heads_for(int waves, int items) { return waves * multiprocessors() / items + 1; }

/// Twice, for the first call must leave the workspace as the second needs it.
void check_relay_keeps_bits(Problem& p) {
  p.options().config = {{"forward.relay", 0}};
  p.verify();
  p.options().config = {{"forward.relay", 1}};
  const ForwardArguments arguments = p.forward_arguments();
  const GuardedBuffer workspace(p.engine, p.plan().workspace_bytes(arguments));
  const std::vector<double> out = p.out.values();
  const std::vector<double> lse = p.lse.values();
  for (int call = 0; call < 2; ++call) {
    p.out.poison();
    p.lse.poison();
    p.upload();
    p.plan().forward(arguments, workspace.memory());
    p.engine.synchronize();
    p.collect(p.outputs());
    CHECK(workspace.guards_intact());
    CHECK((p.out.values() == out));
    CHECK((p.lse.values() == lse));
  }
}

/// The fused form's dQ is summed in no fixed order.
void check_backward_relay_keeps_bits(Problem& p) {
  p.options().config = {{"backward.relay", 0}, {"backward_dq.relay", 0}, {"backward.store_ds", 0}};
  p.verify();
  const std::array before{p.dk.values(), p.dv.values()};
  p.options().config = {{"backward.relay", 1}, {"backward_dq.relay", 1}, {"backward.store_ds", 0}};
  p.verify();
  CHECK((p.dk.values() == before[0]));
  CHECK((p.dv.values() == before[1]));
}

Description forward_waves(std::int64_t seq_k) {
  return {.heads = heads_for(2, 1), .kv_heads = 1, .seq_q = 70, .seq_k = seq_k, .backward = false};
}

/// Their keys take a dozen slots.
Description uneven_sequences(std::int64_t group) {
  return {.heads = heads_for(2, 12) * group,
          .kv_heads = heads_for(2, 12),
          .cu_seqlens_q = cumulative({20, 0, 30, 140, 9}),
          .cu_seqlens_k = cumulative({130, 5, 0, 300, 260})};
}

}  // namespace

TEST_SUITE("small" * doctest::skip(!on_hopper_kernels())) {
  TEST_CASE("a relay keeps the bits of the forward pass") {
    Problem p(shared::full(), forward_waves(600));
    check_relay_keeps_bits(p);
  }

  TEST_CASE("a relay keeps the bits of dK and dV") {
    Problem p(shared::full(), {.heads = heads_for(3, 3), .seq_q = 200, .seq_k = 300});
    check_backward_relay_keeps_bits(p);
  }

  TEST_CASE("short items are drawn for several heads at once") {
    Problem p(shared::packed_causal(), {.heads = 12 * heads_for(1, 3),
                                        .kv_heads = 4 * heads_for(1, 3),
                                        .cu_seqlens_q = cumulative({20, 0, 30, 140, 9, 1})});
    p.options().backward_form = BackwardForm::split;
    p.verify();
  }

  TEST_CASE("the backward kernel clears the sums of later heads itself") {
    Problem p(shared::full(), {.heads = heads_for(3, 2) + 1, .seq_q = 67, .seq_k = 180});
    p.verify();
  }
}

TEST_SUITE("small" * doctest::skip(!on_gpu())) {
  TEST_CASE("a deterministic backward may divide a KV head's query heads") {
    Problem p(shared::causal(), {.heads = 6, .kv_heads = 1, .seq_q = 100});
    p.options().deterministic = true;
    p.verify();
    check_repeatable(p, 2);
  }

  // A distributed call with overlap has a margin, and must give the bits of one without.
  TEST_CASE("deterministic gradients keep their bits whatever the margin") {
    Problem p(shared::causal(), {.heads = 4 * std::int64_t{multiprocessors()},
                                 .kv_heads = multiprocessors(),
                                 .seq_q = 30,
                                 .fp32_results = true});
    p.options().deterministic = true;
    p.verify();
    p.options().sm_margin = multiprocessors() - 1;
    check_repeatable(p, 1);
  }

  TEST_CASE("packed keys that are sorted by their work all get their gradients") {
    Problem p(shared::packed_window(), uneven_sequences(1));
    p.scalars = window_sides(400, 0);
    p.verify();
  }
}

TEST_SUITE("wide" * doctest::skip(!on_hopper_kernels())) {
  TEST_CASE("a relay with descales, a score function and legs that see nothing") {
    Problem fp8(shared::full().dtype(e4m3), forward_waves(200));
    check_relay_keeps_bits(fp8);
    Problem capped(shared::full().head_dim(256).score(dsl::softcap(50.0)), forward_waves(300));
    check_relay_keeps_bits(capped);
  }

  TEST_CASE("a relay with three consumers, and in both kernels of wide heads") {
    Description description = forward_waves(2100);
    description.seq_q = 300;
    Problem narrow(shared::full().head_dim(64), description);
    check_relay_keeps_bits(narrow);
    Problem wide(shared::full().head_dim(256),
                 {.heads = heads_for(2, 1), .seq_q = 100, .seq_k = 200});
    check_backward_relay_keeps_bits(wide);
  }

  TEST_CASE("asking for a relay keeps the bits where a mask hides the last keys") {
    Problem p(shared::full().head_dim(64).mask("ids[kv] == 0"), forward_waves(900));
    std::vector<double> ids(900, 1);
    std::fill_n(ids.begin(), 300, 0);
    p.input("ids", {900}).set(ids);
    check_relay_keeps_bits(p);
  }

  TEST_CASE("a relay of packed rows counts each sink once") {
    Description description = uneven_sequences(2);
    description.seq_q = 230;
    description.backward = false;
    Problem p(shared::packed_full().sinks(true), description);
    check_relay_keeps_bits(p);
  }

  TEST_CASE("an ordered backward takes grouped heads in turn, and clears and sorts as well") {
    Problem p(shared::packed_window(), {.heads = 2 * heads_for(6, 8),
                                        .kv_heads = heads_for(6, 8),
                                        .cu_seqlens_q = cumulative({70, 140}),
                                        .cu_seqlens_k = cumulative({200, 330})});
    p.scalars = window_sides(400, 0);
    p.options().deterministic = true;
    p.options().backward_form = BackwardForm::fused;
    p.verify();
    check_repeatable(p, 2);
  }

  TEST_CASE("heads in turn keep their own score functions") {
    const Variant variant = shared::causal().head_dim(64).score("score * (1 + 0.25 * head)");
    Problem p(variant, {.batch = 2 * multiprocessors(), .heads = 3, .kv_heads = 1, .seq_q = 140});
    p.options().deterministic = true;
    p.options().backward_form = BackwardForm::fused;
    p.verify();
  }
}

}  // namespace flashjit::test
