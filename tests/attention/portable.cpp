// What only the portable kernels have: fp32, their own layouts, and Hopper's results to agree with.
#include "tests/attention/common.hpp"

namespace flashjit::test {
namespace {

using Config = std::map<std::string, int>;

Description ragged() { return {.batch = 2, .heads = 2, .kv_heads = 1, .seq_q = 301, .seq_k = 333}; }

template <class Subject, class Size>
void check_against_default(const Variant& variant, const Size& size, const Config& config = {}) {
  Subject usual(variant, size);
  Subject portable(variant, size);
  portable.options().kernels = Kernels::portable;
  portable.options().config = config;
  verify_alike(usual, portable);
}

}  // namespace

TEST_SUITE("small") {
  TEST_CASE("fp32 decoding appends to a paged cache and rotates") {
    Decoding(shared::causal().dtype(fp32).head_dim(64), {.heads = 4,
                                                         .lengths = {200, 0, 63},
                                                         .queries = {2},
                                                         .fresh = {2},
                                                         .page_size = 4,
                                                         .rotated = 32})
        .verify();
  }

  TEST_CASE("tf32 is less accurate than fp32, and more than bf16" * doctest::skip(!on_gpu())) {
    Problem p(shared::causal().dtype(fp32).head_dim(64), {.seq_q = 100, .backward = false});
    p.options().allow_tf32 = true;
    p.forward();
    const check::Comparison comparison = p.reference().compare("out", p.out.host());
    CHECK_FALSE(comparison.passed());
    CHECK(comparison.error < 0x1p-9);
  }

  TEST_CASE("bf16 queries beyond fp16's range meet an fp8 cache") {
    for (const double size : {0x1p-40, 0x1p40}) {
      Decoding p(shared::fp8_cache(), {.heads = 4, .lengths = {150}});
      std::vector<double> queries = p.q.values();
      for (double& x : queries) x *= size;
      p.q.set(queries);
      p.scale = 0.1 / size;
      p.verify();
    }
  }
}

TEST_SUITE("wide") {
  TEST_CASE("fp32 at each kind of head size, with a capped score") {
    for (const auto& [keys, values] : {std::pair{8, 8}, {72, 40}, {128, 128}, {256, 256}}) {
      INFO("heads of ", keys, " and ", values);
      const Variant variant =
          shared::softcapped().dtype(fp32).head_dim(keys).value_head_dim(values);
      Problem p(variant, {.heads = 2, .kv_heads = 1, .seq_q = 150, .seq_k = 201});
      verify_both_forms(p);
      Decoding(variant, {.heads = 4, .lengths = {150, 1}, .page_size = 16}).verify();
    }
  }
}

TEST_SUITE("portable" * doctest::skip(!on_gpu())) {
  TEST_CASE("the portable kernels agree with the card's own at each head size") {
    for (const int head_dim : {32, 64, 80, 128, 192, 256}) {
      INFO("heads of ", head_dim);
      check_against_default<Problem>(shared::causal().head_dim(head_dim), ragged());
    }
  }

  TEST_CASE("the portable kernels agree with the card's own on packed rows, scores and dropout") {
    check_against_default<Problem>(shared::packed_full(),
                                   Description{.heads = 2, .cu_seqlens_q = {0, 130, 130, 400}});
    check_against_default<Problem>(shared::softcapped(), ragged());
    check_against_default<Problem>(shared::causal().dropout(0.3), ragged());
  }

  TEST_CASE("the portable kernels agree with the card's own in decoding") {
    for (const Variant& variant : {shared::causal(), shared::fp8_cache()}) {
      for (const int queries : {1, 9}) {
        const Requests requests{
            .heads = 8, .kv_heads = 2, .lengths = {900, 17}, .queries = {queries}, .page_size = 16};
        check_against_default<Decoding>(variant, requests);
      }
    }
  }

  TEST_CASE("the portable kernels' other layouts agree") {
    const std::vector<Config> configs{{{"forward.stages", 3},
                                       {"forward.tile_keys", 48},
                                       {"forward.blocks", 1},
                                       {"backward.tile_queries", 32},
                                       {"backward.warps", 4},
                                       {"backward.score_groups", 1},
                                       {"backward.column_groups", 1}},
                                      {{"forward.stages", 1},
                                       {"forward.warps", 8},
                                       {"forward.blocks", 1},
                                       {"backward.tile_queries", 64},
                                       {"backward.warps", 8},
                                       {"backward.blocks", 1},
                                       {"backward.score_groups", 4},
                                       {"backward.column_groups", 4},
                                       {"backward.stages", 1}}};
    for (const Config& config : configs) {
      check_against_default<Problem>(shared::causal().head_dim(64), ragged(), config);
    }
  }

  TEST_CASE("the portable kernels add to dQ in a fixed order") {
    for (const int head_dim : {64, 256}) {
      Problem p(shared::causal().head_dim(head_dim), ragged());
      p.options().kernels = Kernels::portable;
      p.options().deterministic = true;
      p.options().backward_form = BackwardForm::fused;
      p.verify();
      check_repeatable(p, 3);
    }
  }
}

TEST_SUITE("large" * doctest::skip(!on_gpu())) {
  TEST_CASE("fp32 keeps its accuracy over 16384 keys") {
    Problem p(shared::full().dtype(fp32), {.seq_q = 130, .seq_k = 16384});
    std::vector<double> values = p.v.values();
    // Sums whose terms have one sign show most of a bias in their rounding.
    for (double& x : values) x += 4;
    p.v.set(values);
    verify_both_forms(p);
  }
}

}  // namespace flashjit::test
