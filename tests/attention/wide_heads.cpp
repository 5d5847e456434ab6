// Heads wider than 256, and values inside the keys outside decoding.
#include "tests/attention/common.hpp"
#include "tests/support/peaks.hpp"

namespace flashjit::test {
namespace {

Variant widest() { return shared::causal().head_dim(512); }
Variant latent(int keys = 576, int values = 512) {
  return shared::causal().values_in_keys(true).head_dim(keys).value_head_dim(values);
}

}  // namespace

TEST_SUITE_BEGIN("small");

TEST_CASE("wide heads: 512, in every pass") {
  Problem p(widest(), {.heads = 2, .kv_heads = 1, .seq_q = 100, .seq_k = 150});
  impose({Peaks::Kind::retrieved, 12}, p);
  p.verify();
  Decoding(widest(), {.heads = 4, .lengths = {70, 3}, .fresh = {1}, .page_size = 16}).verify();
}

TEST_CASE("wide heads: 576/512 with V inside K gives K the whole gradient") {
  Problem p(latent(), {.heads = 2, .kv_heads = 1, .seq_q = 90, .seq_k = 131});
  p.options().deterministic = true;
  p.verify();
  check_repeatable(p, 1);
}

TEST_SUITE_END();

TEST_SUITE_BEGIN("wide");

TEST_CASE("wide heads: other sizes") {
  for (const auto& [keys, values] :
       {std::pair{384, 384}, {320, 256}, {264, 72}, {64, 512}, {576, 512}}) {
    CAPTURE(keys);
    const Variant variant = shared::causal().head_dim(keys).value_head_dim(values);
    Problem(variant, {.batch = 2, .heads = 2, .seq_q = 133, .memory = Memory::padded}).verify();
  }
}

TEST_CASE("wide heads: V inside K at other sizes") {
  for (const auto& [keys, values] : {std::pair{512, 512}, {320, 256}, {192, 128}, {72, 40}}) {
    CAPTURE(keys);
    Problem p(latent(keys, values), {.batch = 2, .heads = 4, .kv_heads = 1, .seq_q = 200});
    verify_both_forms(p);
  }
}

TEST_CASE("wide heads: V inside K is never given beside it") {
  Problem p(latent(192, 128), {.seq_q = 8});
  ForwardArguments forward = p.forward_arguments();
  forward.v = p.out.device();
  CHECK_THROWS_WITH_AS(p.launch(forward), doctest::Contains("v is given"), InvalidArgument);
  BackwardArguments backward = p.backward_arguments();
  backward.dv = p.out.device();
  CHECK_THROWS_WITH_AS(p.launch(backward), doctest::Contains("dk has the whole gradient"),
                       InvalidArgument);
}

TEST_CASE("wide heads: packed, with a mask, a score function, sinks and dropout") {
  for (const Variant& base : {widest(), latent()}) {
    const Variant variant = base.dtype(fp16)
                                .layout(Layout::thd)
                                .sinks(true)
                                .dropout(0.2)
                                .mask("causal && (q + kv * kv) % 5 != 1")
                                .score("alibi(slopes[head])");
    Problem p(
        variant,
        {.heads = 2, .kv_heads = 1, .seq_q = 210, .cu_seqlens_q = {2, 99, 99, 205}, .dlse = true});
    p.input("slopes", {2}).set({0.1, 0.03});
    p.differentiate("slopes");
    p.verify();
  }
}

TEST_CASE("wide heads: any scale, and large scores") {
  for (const Variant& variant : {widest(), latent()}) {
    Problem p(variant, {.seq_q = 70});
    for (const double scale : {0.0, 1e-7, -0.3, 200.0}) {
      CAPTURE(scale);
      p.scale = scale;
      p.verify();
    }
  }
}

TEST_CASE("wide heads: gradients accumulate over pieces") {
  for (const Variant& variant : {widest(), latent()}) {
    Problem p(variant, {.heads = 4, .kv_heads = 2, .seq_q = 150, .fp32_results = true});
    verify_in_pieces(p, {.q = {70}, .kv = {90}});
  }
}

TEST_CASE("wide heads: fp32 and fp8") {
  Problem(widest().dtype(fp32), {.heads = 2, .seq_q = 70}).verify();
  Problem(widest().dtype(e4m3), {.heads = 2, .seq_q = 150, .backward = false}).verify();
  Decoding(widest().key_dtype(e4m3), {.heads = 32, .lengths = {200, 31}, .page_size = 16}).verify();
}

TEST_SUITE_END();

}  // namespace flashjit::test
