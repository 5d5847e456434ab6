// Masks, score functions, their inputs' gradients and dropout against the reference.
#include <algorithm>
#include <cmath>

#include "tests/attention/common.hpp"

namespace flashjit::test {
namespace {

using namespace dsl;

Variant masked(const Expr& mask) { return Variant().head_dim(64).mask(mask); }
Variant scored(const Expr& function) { return Variant().head_dim(64).score(function); }
Description moderate() {
  return {.batch = 2, .heads = 2, .kv_heads = 1, .seq_q = 390, .seq_k = 450};
}

void check_variant(const Variant& variant) {
  Problem p(variant, moderate());
  verify_both_forms(p);
}

/// True for about one in `period` of the places, with no pattern that follows tiles.
auto scattered(std::uint64_t period) {
  return [period](const Extents& at) {
    std::uint64_t hash = 1;
    for (const std::int64_t index : at) hash = (hash + index) * 0x9e3779b97f4a7c15 >> 7;
    return hash % period == 0;
  };
}

void check_bias_gradient(const Extents& shape, bool deterministic) {
  Problem p(shared::biased(), {.batch = 2, .heads = 2, .kv_heads = 1, .seq_q = 90, .seq_k = 150});
  p.input("lengths", {2}).set({150, 101});
  p.input("bias", shape);
  p.differentiate("bias");
  p.options().deterministic = deterministic;
  p.verify();
  if (deterministic) check_repeatable(p, 2);
}

}  // namespace

TEST_SUITE_BEGIN("small");

TEST_CASE("a window changes from call to call without a compile") {
  Problem p(shared::window(), {.seq_q = 350, .seq_k = 390});
  p.verify();
  const std::int64_t compiled = p.engine.cache_statistics().compiled;
  for (const Extents& sides : {Extents{0, 0}, {127, 0}, {40, 200}, {-1, 3}, {130, -1}}) {
    INFO("window ", sides[0], ", ", sides[1]);
    p.scalars = window_sides(sides[0], sides[1]);
    p.verify();
  }
  CHECK(p.engine.cache_statistics().compiled == compiled);
}

TEST_CASE("causal documents") {
  Problem p(shared::documents(), {.batch = 2, .heads = 2, .kv_heads = 1, .seq_q = 400});
  bind_documents(p, {3, 270, 1, 126});
  verify_both_forms(p);
}

TEST_CASE("a dense mask with empty, full and partial tiles") {
  Problem p(shared::dense_mask(), {.heads = 2, .seq_q = 300, .seq_k = 400});
  p.input("visible", {300, 400}).generate([](const Extents& at) {
    return at[1] >= 256 ? scattered(3)(at) : at[0] >= 192;
  });
  p.verify();
}

TEST_CASE("timestamps in fp64 decide a mask, shift the scores and get a gradient") {
  const Input time = input<double>("time");
  const Expr age = to_double(time(q)) - to_double(time(kv));
  Problem p(masked(abs(age) < to_double(9.1)).score(score - round_bf16(kv / 300.0) + age / 8),
            {.seq_q = 300});
  p.input("time", {300}).generate([](const Extents& at) { return 1.7e9 + 0.25 * at[0]; });
  p.differentiate("time");
  p.verify();
}

TEST_CASE("softcap 50 on large scores at head size 256") {
  Problem p(shared::softcapped(), {.seq_q = 300});
  p.q.fill_normal(5, 12);
  verify_both_forms(p);
}

TEST_CASE("softcap 1 leaves hidden keys hidden") {
  Problem p(shared::softcapped(), {.heads = 2, .kv_heads = 1, .seq_q = 150});
  p.scalars = {{"cap", 1.0}};
  p.verify();
}

TEST_CASE("the gradient of a full bias") { check_bias_gradient({2, 2, 90, 150}, false); }

TEST_CASE("the gradient of a broadcast bias") {
  check_bias_gradient({1, 2, 90, 150}, false);
  check_bias_gradient({2, 1, 1, 150}, false);
}

TEST_CASE("the gradients of a bucketed table and of slopes, with dropout") {
  Problem p(shared::relative().scale(1), {.batch = 2, .heads = 2, .seq_q = 170, .seq_k = 200});
  p.q.fill_normal(3, 0.125);
  bind_relative(p);
  p.verify();
}

TEST_CASE("the gradients of inputs and sinks repeat their bits") {
  Problem p(shared::relative().sinks(true), {.batch = 2, .heads = 2, .kv_heads = 1, .seq_q = 150});
  bind_relative(p);
  p.options().deterministic = true;
  p.verify();
  check_repeatable(p, 2);
}

TEST_CASE("dropout drops its share, follows the seed, and spares the log-sum-exp") {
  Problem p(shared::relative().dropout(0.5), {.heads = 2, .seq_q = 200, .seq_k = 64});
  bind_relative(p);
  // With v the identity, the output is the matrix of weights.
  p.v.generate([](const Extents& at) { return at[1] == at[3]; });
  p.q.fill(0);
  p.inputs.at("slopes").fill(0);
  p.verify();
  const std::vector<double> weights = p.out.values();
  const std::vector<double> lse = p.lse.values();
  const auto dropped = static_cast<double>(std::ranges::count(weights, 0));
  CHECK(std::abs(dropped / static_cast<double>(weights.size()) - 0.5) < 0.01);
  p.dropout_seed.slice(0, 1, 1).fill(8);
  p.verify();
  CHECK(largest_difference(p.out.values(), weights) > 0);
  CHECK(largest_difference(p.lse.values(), lse) == 0);
}

TEST_SUITE_END();
TEST_SUITE_BEGIN("wide");

TEST_CASE("causal from the top left") { check_variant(masked(causal_top_left())); }
TEST_CASE("a constant window") { check_variant(masked(window(127, 0))); }
TEST_CASE("a window on both sides") { check_variant(masked(window(33, 140))); }
TEST_CASE("chunks") { check_variant(masked(causal() && chunks(100))); }
TEST_CASE("a prefix") { check_variant(masked(prefix(200))); }
TEST_CASE("a mask that hides everything") { check_variant(masked(false)); }
TEST_CASE("a band of slope two") { check_variant(masked(kv <= 2 * q && 2 * kv + 100 >= q)); }
TEST_CASE("a dilated window") { check_variant(masked(window(200, 0) && (q - kv) % 3 == 0)); }

TEST_CASE("a window with sink tokens") {
  check_variant(masked(causal() && (window(63, 0) || sink_tokens(4))));
}

TEST_CASE("a mask that depends on the head and the batch entry") {
  check_variant(masked(window(20 + 150 * head, 90 * batch)));
}

TEST_CASE("a neighbourhood in two dimensions") {
  check_variant(
      masked(abs(floor_div(q, 21) - floor_div(kv, 21)) <= 2 && abs(q % 21 - kv % 21) <= 3));
}

TEST_CASE("integers floor, wrap and divide by zero as the language says") {
  const Expr hash = (q * 0x61c8864680b583eb ^ kv << (q % 70 - 3)) >> 59;
  check_variant(
      masked((hash % (kv % 5 - 2) == 0 || floor_div(q - kv, -7) % 4 == 1) && (~kv & 9) != 0));
}

TEST_CASE("reals in a mask") {
  check_variant(masked(to_int(kv / 3.0 * 3) == kv && kv / (q + 1) < 1.5));
}

TEST_CASE("a prefix for each batch entry") {
  Problem p(masked(prefix(input<std::int64_t>("lengths")(batch))), moderate());
  p.input("lengths", {2}).set({0, 300});
  verify_both_forms(p);
}

TEST_CASE("key padding with NaN behind it") {
  Problem p(masked(causal() && key_padding(input<int>("lengths"))), moderate());
  p.input("lengths", {2}).set({450, 131});
  for (const Array& data : {p.k, p.v}) data.slice(0, 1, 1).slice(1, 131, 450 - 131).poison();
  verify_both_forms(p);
}

TEST_CASE("documents in any order, with ids for the queries too") {
  Problem p(masked(same_document(input<std::int16_t>("q_ids", 2), input<std::uint8_t>("ids", 2))),
            moderate());
  p.input("q_ids", {2, 390}).generate([](const Extents& at) { return (at[1] / 140 + at[0]) % 4; });
  p.input("ids", {2, 450}).generate([](const Extents& at) { return 2 - at[1] / 130 % 3; });
  verify_both_forms(p);
}

TEST_CASE("documents within packed sequences") {
  Problem p(masked(causal() && same_document(input<int>("ids"))).layout(Layout::thd),
            {.heads = 2, .cu_seqlens_q = cumulative({300, 5, 420})});
  p.input("ids", {725}).generate([](const Extents& at) { return at[0] / 270; });
  verify_both_forms(p);
}

TEST_CASE("a block-sparse mask") {
  const Input blocks = input<bool>("blocks", 3);
  Problem p(masked(blocks(head, floor_div(q, 128), floor_div(kv, 128))),
            {.heads = 2, .seq_q = 900});
  p.input("blocks", {2, 8, 8}).generate(scattered(3));
  verify_both_forms(p);
}

TEST_CASE("a strided dense mask for each head and batch entry") {
  Problem p(masked(input<bool>("visible", 4)(batch, head, q, kv)), moderate());
  Array& visible = p.input("visible", {2, 2, 450, 390});
  visible = visible.transposed(2, 3);
  visible.generate(scattered(50));
  verify_both_forms(p);
}

TEST_CASE("a table indexed from the end and out of range") {
  Problem p(masked(input<std::int8_t>("allowed")(kv - q) > 0), moderate());
  p.input("allowed", {200}).generate([](const Extents& at) { return at[0] % 150 < 30 ? 1 : -1; });
  verify_both_forms(p);
}

TEST_CASE("a tree of draft tokens behind a shared prefix") {
  const Expr node = kv - (kv_len - q_len);
  Problem p(masked(node < 0 || input<bool>("ancestor", 3)(batch, q, node)).dtype(fp16),
            {.batch = 2, .heads = 4, .kv_heads = 1, .seq_q = 60, .seq_k = 700, .backward = false});
  p.input("ancestor", {2, 60, 60}).generate([](const Extents& at) {
    std::int64_t node = at[1];
    while (node > at[2]) node = (node - 1) / (2 + at[0]);
    return node == at[2];
  });
  p.verify();
}

TEST_CASE("a constant softcap") { check_variant(scored(softcap(2)).mask(window(200, 0))); }
TEST_CASE("ALiBi") { check_variant(scored(alibi(exp2(-4.0 * (head + 1)))).mask(causal())); }
TEST_CASE("a score that ignores the product") { check_variant(scored(-abs(q - kv) / 16)); }
TEST_CASE("a score of minus infinity") { check_variant(scored(where(kv + 200 <= q, score, -inf))); }
TEST_CASE("a decreasing score") { check_variant(scored(-2 * score).mask(causal())); }

TEST_CASE("smooth functions of the score") {
  check_variant(scored(sin(score) + cos(score / 2) * erf(score) + sigmoid(score) +
                       log(1 + exp(score)) - log2(2 + score * score) + sqrt(1 + exp2(score)) / 4 +
                       pow(1 + score * score, 0.25)));
}

TEST_CASE("functions that stay accurate near 0 and in their tails") {
  check_variant(scored(log1p(exp(score)) + expm1(score / 8) + erfc(score) + log10(cosh(score)) +
                       hypot(score, 1) / 4 - sinh(score / 4) + round_fp16(kv / 300.0)));
}

TEST_CASE("piecewise functions of the score") {
  check_variant(scored(clamp(score, -1, 1.5) + where(score > 0, score, 0.25 * score) +
                       abs(score) / 8 + floor(q / 7.0) % 2 * ceil(kv / 90.0) / 8));
}

TEST_CASE("softcap, ALiBi, a window, sinks and grouped heads at head size 256") {
  const Expr slope = input("slopes", bf16, 2)(batch, head);
  Problem p(scored(alibi(slope, softcap(30))).head_dim(256).mask(window(150, 0)).sinks(true),
            {.batch = 2, .heads = 4, .kv_heads = 2, .seq_q = 300});
  p.input("slopes", {2, 4}).generate([](const Extents& at) { return 0.01 * (at[0] + at[1]); });
  p.differentiate("slopes");
  verify_both_forms(p);
}

TEST_CASE("the gradient of an input that is read twice and scales the score") {
  const Input gate = input("gate", fp16);
  Problem p(scored(score * sigmoid(gate(kv)) + gate(q) * gate(kv) / 4).mask(causal()), moderate());
  p.input("gate", {450});
  p.differentiate("gate");
  verify_both_forms(p);
}

TEST_CASE("deterministic gradients of a bias") {
  check_bias_gradient({2, 2, 90, 150}, true);
  check_bias_gradient({1, 1, 90, 150}, true);
}

TEST_CASE("a bucketed table with padding and dropout, by both backward forms") {
  const Variant variant = shared::relative().dtype(bf16).mask(key_padding(input<int>("lengths")));
  Problem p(variant, {.batch = 3, .heads = 4, .seq_q = 256});
  p.input("lengths", {3}).set({256, 17, 190});
  bind_relative(p);
  verify_both_forms(p);
}

TEST_CASE("dropout at any rate, with causal and grouped heads") {
  for (const double rate : {0.1, 0.9}) check_variant(shared::causal().dropout(rate));
}

TEST_SUITE_END();

TEST_SUITE("large" * doctest::skip(!on_gpu())) {
  TEST_CASE("six documents in 8192 tokens") {
    Problem p(shared::documents(), {.seq_q = 8192});
    bind_documents(p, {3000, 211, 1900, 640, 2300, 141});
    verify_both_forms(p);
  }

  TEST_CASE("a sparse mask over more than 32 tiles of keys and of queries") {
    const Input blocks = input<bool>("blocks", 2);
    Problem p(masked(blocks(floor_div(q, 200), floor_div(kv, 200))), {.seq_q = 9000});
    p.input("blocks", {45, 45}).generate(scattered(12));
    verify_both_forms(p);
  }
}

}  // namespace flashjit::test
