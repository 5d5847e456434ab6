// Types, head sizes, lengths, head counts and scales against the reference.
#include <utility>

#include "tests/attention/common.hpp"

namespace flashjit::test {
namespace {

using Pair = std::pair<int, int>;

void check_lengths(const Variant& variant, const std::vector<Pair>& lengths) {
  for (const auto& [seq_q, seq_k] : lengths) {
    Problem(variant, {.seq_q = seq_q, .seq_k = seq_k}).verify();
  }
}

/// Four sizes from `first` on, between them with both types, both masks and both backward forms.
void check_head_sizes(int first) {
  for (int i = 0; i < 4; ++i) {
    const int turn = i + first / 32;
    const Variant base = turn % 2 == 0 ? shared::causal() : shared::full();
    Problem p(base.head_dim(first + 8 * i).dtype(turn % 4 < 2 ? bf16 : fp16),
              {.heads = 2, .kv_heads = 1, .seq_q = 141, .seq_k = 203});
    verify_both_forms(p);
  }
}

void check_value_sizes(const std::vector<Pair>& sizes) {
  for (const auto& [qk, v] : sizes) {
    Problem p(shared::causal().head_dim(qk).value_head_dim(v), {.heads = 2, .seq_q = 210});
    verify_both_forms(p);
  }
}

void check_prime_lengths(int head_dim) {
  check_lengths(shared::causal().head_dim(head_dim), {{19, 19}, {1021, 1021}});
  check_lengths(shared::full().head_dim(head_dim), {{19, 19}, {997, 997}});
}

void check_repeats(int head_dim, const Description& description, int runs) {
  Problem p(shared::causal().head_dim(head_dim), description);
  p.options().deterministic = true;
  p.forward();
  p.backward();
  check_repeatable(p, runs);
}

void check_deterministic_window(std::int64_t heads, const std::vector<int>& lengths) {
  Problem p(shared::packed_window(),
            {.heads = heads, .kv_heads = 2, .cu_seqlens_q = cumulative(lengths)});
  p.scalars = window_sides(127, 0);
  p.options().deterministic = true;
  p.verify();
  check_repeatable(p, 1);
}

constexpr int kManyRuns = 200;
Description long_batch() { return {.batch = 2, .heads = 16, .kv_heads = 2, .seq_q = 4096}; }

}  // namespace

TEST_SUITE_BEGIN("small");

TEST_CASE("one whole tile") { check_lengths(shared::full(), {{128, 128}}); }

TEST_CASE("full attention at ragged lengths") {
  check_lengths(shared::full(), {{19, 19}, {129, 257}, {300, 7}, {1, 399}});
}

TEST_CASE("causal attention at ragged lengths") {
  check_lengths(shared::causal(), {{19, 19}, {389, 389}, {65, 300}, {300, 65}, {1, 177}});
}

TEST_CASE("grouped heads in a batch, by both backward forms") {
  Problem p(shared::causal(), {.batch = 2, .heads = 6, .kv_heads = 2, .seq_q = 150, .seq_k = 190});
  verify_both_forms(p);
}

TEST_CASE("gaps between vectors, rows and heads are neither used nor written") {
  Problem p(shared::full(), {.batch = 2, .heads = 2, .seq_q = 133, .memory = Memory::padded});
  verify_both_forms(p);
}

TEST_CASE("results in fp32") {
  Problem p(shared::causal(), {.heads = 2, .kv_heads = 1, .seq_q = 170, .fp32_results = true});
  verify_both_forms(p);
}

TEST_CASE("the log-sum-exp is optional") {
  Problem p(shared::causal(), {.heads = 2, .seq_q = 140, .backward = false});
  p.verify();
  const std::vector<double> expected = p.out.values();
  p.lse = {};
  p.forward();
  CHECK(largest_difference(p.out.values(), expected) == 0);
}

TEST_CASE("head size 80 in fp16, packed, does not spill into the next head") {
  const std::vector<int> cu_seqlens = cumulative({64, 1, 196, 37});
  Problem(shared::packed_full(), {.heads = 3, .cu_seqlens_q = cu_seqlens}).verify();
}

TEST_CASE("head size 192 with values of 128") {
  const Variant variant = shared::causal().head_dim(192).value_head_dim(128).scale(0.135234);
  Problem(variant, {.heads = 2, .seq_q = 261}).verify();
}

TEST_CASE("packed sequences of unequal query and key lengths") {
  Problem p(shared::packed_window(), {.heads = 2,
                                      .kv_heads = 1,
                                      .cu_seqlens_q = cumulative({130, 1, 0, 77}),
                                      .cu_seqlens_k = cumulative({60, 200, 9, 140})});
  p.scalars = window_sides(-1, 0);
  verify_both_forms(p);
}

TEST_CASE("any scale: large, zero and negative") {
  for (const double scale : {0.5, 1.3, 0.0, -0.2}) {
    CAPTURE(scale);
    Problem(shared::causal().scale(scale), {.seq_q = 140, .seq_k = 200}).verify();
  }
}

TEST_CASE("a call's scale overrides the variant's") {
  Problem p(shared::full().scale(3), {.seq_q = 50, .seq_k = 140});
  p.scale = -0.05;
  p.verify();
}

TEST_CASE("sinks of each type, with their gradient") {
  for (const DType dtype : {fp32, bf16, fp16}) {
    Problem p(shared::window().sinks(true),
              {.batch = 2, .heads = 4, .kv_heads = 1, .seq_q = 140, .seq_k = 100, .dlse = true});
    p.scalars = window_sides(31, 0);
    p.sinks = Array(p.engine, dtype, {4});
    p.sinks.set({0.5, 4, -3, dtype == fp32 ? 100 : kMinusInfinity});
    p.verify();
  }
}

TEST_CASE("a gradient through the log-sum-exp adds to that through the output") {
  Problem p(shared::causal(), {.heads = 2, .seq_q = 200, .seq_k = 150, .dlse = true});
  verify_both_forms(p);
}

TEST_CASE("a deterministic backward of packed windows") {
  check_deterministic_window(4, {1, 70, 300});
}

TEST_SUITE_END();
TEST_SUITE_BEGIN("wide");

TEST_CASE("head sizes 8 to 32") { check_head_sizes(8); }
TEST_CASE("head sizes 40 to 64") { check_head_sizes(40); }
TEST_CASE("head sizes 72 to 96") { check_head_sizes(72); }
TEST_CASE("head sizes 104 to 128") { check_head_sizes(104); }
TEST_CASE("head sizes 136 to 160") { check_head_sizes(136); }
TEST_CASE("head sizes 168 to 192") { check_head_sizes(168); }
TEST_CASE("head sizes 200 to 224") { check_head_sizes(200); }
TEST_CASE("head sizes 232 to 256") { check_head_sizes(232); }
TEST_CASE("values narrower than keys") { check_value_sizes({{192, 128}, {256, 8}, {96, 72}}); }
TEST_CASE("values wider than keys") { check_value_sizes({{64, 256}, {8, 136}}); }

TEST_CASE("prime lengths at head size 16") { check_prime_lengths(16); }
TEST_CASE("prime lengths at head size 32") { check_prime_lengths(32); }
TEST_CASE("prime lengths at head size 64") { check_prime_lengths(64); }
TEST_CASE("prime lengths at head size 128") { check_prime_lengths(128); }

TEST_CASE("lengths on both sides of every tile edge") {
  for (const int edge : {64, 128, 176, 192, 256}) {
    check_lengths(shared::causal(), {{edge - 1, edge + 1}, {edge, edge}, {edge + 1, edge - 1}});
  }
}

TEST_CASE("many queries and few keys, and the reverse") {
  check_lengths(shared::full(), {{16281, 7}, {7, 4099}});
  check_lengths(shared::causal(), {{4097, 163}, {7, 4099}});
}

TEST_CASE("any number of query heads may share a key head") {
  for (const int ratio : {3, 5, 6, 7, 16, 64}) {
    Problem p(shared::causal(), {.heads = 2 * ratio, .kv_heads = 2, .seq_q = 33, .seq_k = 70});
    verify_both_forms(p);
  }
}

TEST_CASE("more tiles than a GPU has multiprocessors") {
  Problem p(shared::causal().head_dim(32), {.batch = 9, .heads = 12, .kv_heads = 4, .seq_q = 140});
  verify_both_forms(p);
}

TEST_CASE("a deterministic backward repeats its bits") {
  for (const int head_dim : {64, 128, 256}) {
    check_repeats(head_dim, {.batch = 2, .heads = 4, .kv_heads = 2, .seq_q = 520}, 3);
  }
}

TEST_CASE("fp32") {
  for (const double scale : {0.125, 1.3}) {
    const Variant variant = shared::causal().dtype(fp32).head_dim(64).scale(scale).sinks(true);
    Problem p(variant, {.heads = 4, .kv_heads = 2, .seq_q = 301, .seq_k = 333, .dlse = true});
    verify_both_forms(p);
  }
  Problem p(shared::relative().dtype(fp32), {.batch = 2, .heads = 2, .seq_q = 200});
  bind_relative(p);
  p.verify();
}

TEST_SUITE_END();

TEST_SUITE("large" * doctest::skip(!on_gpu())) {
  TEST_CASE("length 3989, causal") { check_lengths(shared::causal(), {{3989, 3989}}); }
  TEST_CASE("length 3989, full") { check_lengths(shared::full().head_dim(64), {{3989, 3989}}); }
  TEST_CASE("length 8080, causal") { check_lengths(shared::causal().head_dim(16), {{8080, 8080}}); }
  TEST_CASE("8122 queries and 2159 keys") {
    check_lengths(shared::full().head_dim(32).scale(1.3), {{8122, 2159}});
  }
  TEST_CASE("a deterministic backward of long packed windows") {
    check_deterministic_window(16, {1, 700, 4096});
  }
  TEST_CASE("200 runs agree at head size 64") { check_repeats(64, long_batch(), kManyRuns); }
  TEST_CASE("200 runs agree at head size 128") { check_repeats(128, long_batch(), kManyRuns); }
  TEST_CASE("200 runs agree at head size 256") { check_repeats(256, long_batch(), kManyRuns); }
}

}  // namespace flashjit::test
