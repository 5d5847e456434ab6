// The split form, where it passes dS through the workspace.
#include "tests/attention/common.hpp"

namespace flashjit::test {
namespace {

void store_ds(Problem& p, int setting) {
  p.options().backward_form = BackwardForm::split;
  p.options().config = {{"backward.store_ds", setting}};
}

/// What the setting adds to the call's workspace. It stays on.
std::size_t stored_bytes(Problem& p) {
  store_ds(p, 0);
  const std::size_t without = p.plan().workspace_bytes(p.backward_arguments());
  store_ds(p, 1);
  return p.plan().workspace_bytes(p.backward_arguments()) - without;
}

}  // namespace

TEST_SUITE("small" * doctest::skip(!on_hopper_kernels())) {
  TEST_CASE("a stored dS goes a chunk of heads at a time, whatever the margin") {
    // Each head has 2 MiB of it.
    const std::int64_t heads = (multiprocessors() / 2 + 1) * 2;
    Problem p(shared::causal(), {.batch = 2, .heads = heads / 2, .seq_q = 970});
    CHECK(stored_bytes(p) == heads / 2 * (2 << 20));
    p.verify();
    p.options().sm_margin = 1;
    check_repeatable(p, 1);
  }

  TEST_CASE("cells of dS that were never stored count as zeros") {
    for (const auto& [seq_q, seq_k] : {std::pair(333, 140), std::pair(70, 400)}) {
      Problem p(shared::softcapped(), {.heads = 4, .kv_heads = 2, .seq_q = seq_q, .seq_k = seq_k});
      CHECK(stored_bytes(p) > 0);
      p.verify();
    }
  }

  TEST_CASE("a long plan has the workspace for a shorter call that stores dS") {
    Problem p(shared::causal(), {.heads = 2, .seq_q = 700});
    const std::size_t needed = stored_bytes(p);
    const Plan plan = p.engine.plan(shared::causal(), {1, 2, 2, 20000}, p.options());
    CHECK(plan.workspace_bytes(p.backward_arguments()) >= needed);
    CHECK(plan.workspace_bytes(p.backward_arguments()) <= plan.workspace_bytes());
  }
}

TEST_SUITE("wide" * doctest::skip(!on_hopper_kernels())) {
  TEST_CASE("a stored dS follows windows, also empty ones, and dropout") {
    const Variant variant = shared::window().head_dim(192).value_head_dim(128).dropout(0.25);
    for (const auto& [left, right] : {std::pair(70, 3), std::pair(-130, 200), std::pair(5, -40)}) {
      CAPTURE(left);
      Problem p(variant,
                {.batch = 2, .heads = 3, .seq_q = 450, .seq_k = 390, .fp32_results = left < 0});
      p.scalars = window_sides(left, right);
      CHECK(stored_bytes(p) > 0);
      p.verify();
    }
  }

  TEST_CASE("heads whose dS would not fit find it again") {
    Problem p(shared::softcapped(),
              {.seq_q = 64 * 256 * std::int64_t{multiprocessors()} / 100 + 64, .seq_k = 6400});
    CHECK(stored_bytes(p) == 0);
  }
}

}  // namespace flashjit::test
