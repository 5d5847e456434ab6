// The settings of Hopper's forward kernel that change how it computes, and not only its sizes.
#include <algorithm>
#include <cmath>
#include <map>

#include "tests/attention/common.hpp"

namespace flashjit::test {
namespace {

using Settings = std::map<std::string, int>;

Settings shortcuts() { return {{"forward.staged_output", 1}, {"forward.early_weights", 1}}; }

void verify_with(const Settings& settings, const Variant& variant, Description description) {
  description.backward = false;
  Problem p(variant, description);
  p.options().config = settings;
  p.verify();
}

Description ragged() {
  return {.batch = 2, .heads = 2, .seq_q = 403, .seq_k = 341, .memory = Memory::padded};
}

}  // namespace

TEST_SUITE("small" * doctest::skip(!on_hopper_kernels())) {
  TEST_CASE("the forward shortcuts hold with rows that see nothing, and keep packed rows apart") {
    verify_with(shortcuts(), shared::packed_causal(),
                {.heads = 2,
                 .cu_seqlens_q = cumulative({9, 300, 0, 130}),
                 .cu_seqlens_k = cumulative({201, 170, 50, 0})});
  }

  TEST_CASE("stacked heads keep their rows, sinks and slopes, in groups of any size") {
    const Variant variant = Variant().head_dim(64).sinks(true).max_score(true);
    for (const int group : {8, 12, 2, 3}) {
      CAPTURE(group);
      Problem p(variant.mask("window(127, 0)").score("alibi(slopes[head])"),
                {.heads = 2 * group,
                 .kv_heads = 2,
                 .seq_q = 83,
                 .seq_k = 300,
                 .backward = false,
                 .fp32_results = group == 12,
                 .memory = Memory::padded});
      p.input("slopes", {2 * group});
      p.options().config = {{"forward.tile_heads", 8}, {"forward.tile_keys", 144}};
      p.verify();
    }
  }

  TEST_CASE("stacked heads keep packed sequences apart") {
    verify_with({{"forward.tile_heads", 4}}, shared::packed_causal(),
                {.heads = 32,
                 .kv_heads = 8,
                 .cu_seqlens_q = cumulative({9, 100, 0, 33, 70}),
                 .cu_seqlens_k = cumulative({201, 70, 50, 0, 70})});
  }

  TEST_CASE("three consumers start with a short tile, and skip the warps that see nothing") {
    for (const auto& [seq_q, left] :
         {std::pair(257, 1000), std::pair(200, 20), std::pair(400, 150)}) {
      CAPTURE(seq_q);
      Problem p(shared::window(), {.heads = 2, .seq_q = seq_q, .seq_k = 330, .backward = false});
      p.scalars = window_sides(left, 0);
      p.options().config = {{"forward.tile_queries", 192}, {"forward.producer_registers", 32}};
      p.verify();
    }
  }

  TEST_CASE("a staged output may be asked for where V is widened") {
    verify_with({{"forward.staged_output", 1}}, shared::fp8_causal(), {.seq_q = 150});
  }

  TEST_CASE("the forward shortcuts notice one score that is huge or NaN") {
    for (const int key : {0, 1, 8, 9, 100}) {
      Problem p(
          shared::packed_causal(),
          {.cu_seqlens_q = cumulative({2}), .cu_seqlens_k = cumulative({300}), .backward = false});
      p.options().config = shortcuts();
      p.q.fill(1);
      p.k.slice(0, key, 1).fill(64);
      p.verify();
      p.k.slice(0, key, 1).poison();
      p.forward();
      CHECK(std::ranges::all_of(p.out.values(), [](double x) { return std::isnan(x); }));
    }
  }
}

TEST_SUITE("wide" * doctest::skip(!on_hopper_kernels())) {
  TEST_CASE("the forward shortcuts with three consumers, odd heads and fp8") {
    Settings three = shortcuts();
    three.insert({{"forward.tile_queries", 192}, {"forward.producer_registers", 32}});
    verify_with(three, shared::causal().head_dim(64), ragged());
    verify_with(shortcuts(), shared::full().dtype(fp16).head_dim(72), ragged());
    verify_with(shortcuts(), shared::fp8_causal(), ragged());
  }

  TEST_CASE("early weights keep the bits, also where later tiles outgrow the anchors") {
    Problem p(shared::full(), {.heads = 2, .seq_q = 150, .seq_k = 700, .backward = false});
    p.k.slice(1, 130, 1).fill(8);
    p.k.slice(1, 120, 1).fill(-8);
    p.options().config = {{"forward.early_weights", 0}};
    p.verify();
    const std::vector<double> out = p.out.values();
    const std::vector<double> lse = p.lse.values();
    p.options().config = {{"forward.early_weights", 1}};
    p.verify();
    CHECK((p.out.values() == out));
    CHECK((p.lse.values() == lse));
  }

  TEST_CASE("without a mask the keys may end anywhere in a tile") {
    for (const std::int64_t keys : {1, 15, 16, 17, 111, 112, 113, 127}) {
      Problem p(shared::full(), {.seq_q = 70, .seq_k = 256 + keys});
      p.options().backward_form = BackwardForm::split;
      p.verify();
    }
  }

  TEST_CASE("one tile holds a few keys") {
    for (const int head_dim : {64, 128}) {
      verify_with({}, shared::full().head_dim(head_dim), {.heads = 2, .seq_q = 403, .seq_k = 163});
    }
  }

  TEST_CASE("fp8 forward in its other orders and tiles") {
    for (const Settings& settings :
         {Settings{{"forward.item_stages", 1}},
          Settings{{"forward.tile_keys", 96}, {"forward.guess_peaks", 0}}}) {
      verify_with(settings, shared::fp8_causal(), ragged());
    }
    verify_with({{"forward.tile_keys", 176}}, shared::fp8_causal().head_dim(48), ragged());
  }
}

}  // namespace flashjit::test
