// fp8 in the forward pass and in decoding. Every fp8 tensor has descales of its own.
#include <algorithm>
#include <cmath>
#include <functional>

#include "flashjit/inspect.hpp"
#include "tests/attention/common.hpp"

namespace flashjit::test {
namespace {

Description forward_only(Description description) {
  description.backward = false;
  return description;
}

/// Calls `test` as the problem plans itself, and on a GPU also as long sequences would.
void for_each_configuration(Problem& p, const std::function<void()>& test) {
  test();
  if (!on_gpu()) return;
  INFO("configured for long sequences");
  for (const KernelSource& unit : emit(p.variant, {.seq_q = 16384}, {}, gpu_architecture())) {
    p.options().config.insert(unit.config.begin(), unit.config.end());
  }
  test();
}

void verify_each_way(Problem& p) {
  const check::Reference reference = p.reference();
  for_each_configuration(p, [&] {
    p.forward();
    p.check_results(reference);
  });
}

void verify_each_way(const Variant& variant, const Description& description) {
  Problem p(variant, forward_only(description));
  verify_each_way(p);
}

Variant packed_e5m2() { return shared::packed_full().dtype(e5m2); }

/// One key has the score 0 and the value 0. The others have values of 1, and weights of about
/// 2^-11 of its own, which e4m3 cannot hold as they are.
void make_peaked(Operands& p, std::int64_t peak) {
  p.scale = std::log(2);
  for (const Array& descale : {p.q_descale, p.k_descale, p.v_descale}) descale.fill(1);
  p.q.generate([](const Extents& at) { return at[3] < 2 ? 1 : 0; });
  p.k.generate([&](const Extents& at) {
    if (at[1] == peak || at[3] > 1) return 0.0;
    return at[3] == 0 ? -11.0 : static_cast<double>(at[1] % 16 - 8) / 8;
  });
  p.v.generate([&](const Extents& at) { return at[1] == peak ? 0 : 1; });
}

/// The greatest error of `out` as a share of the right value.
double relative_error(const Operands& p, const check::Reference& reference) {
  const std::vector<double> expected = check::read(reference.exact("out"));
  std::vector<double> ratios = p.out.values();
  for (std::size_t i = 0; i < ratios.size(); ++i) ratios[i] /= expected[i];
  return largest_difference(ratios, std::vector<double>(ratios.size(), 1));
}

/// One key is an attention sink with the value 0. All others have values of 1, and scores that are
/// 12 to 15 lower, so they alone make the output.
void check_under_sink(int keys) {
  for (const int sink : {0, keys - 9}) {
    Problem p(shared::fp8_causal(), forward_only({.seq_q = 2, .seq_k = keys}));
    make_peaked(p, sink);
    p.scale = 1;
    p.k.generate([&](const Extents& at) {
      if (at[1] == sink || at[3] > 1) return 0.0;
      return at[3] == 0 ? -12.0 : static_cast<double>(at[1] % 13) / -4;
    });
    p.forward();
    CHECK(relative_error(p, p.reference()) < 0.01);
  }
}

void make_values_positive(const Operands& p, bool uniform) {
  p.v.generate([&](const Extents& at) {
    const std::uint64_t hash = static_cast<std::uint64_t>(at[1] * 128 + at[3]) * 0x9e3779b97f4a7c15;
    return uniform ? static_cast<double>((hash ^ hash >> 29) % 2001) / 1000 : 1;
  });
}

/// The errors of every path over `keys` keys, always in the same order.
std::vector<double> errors_at_length(int queries, int keys, bool uniform) {
  const Variant variant = shared::fp8_causal();
  std::vector<double> errors;
  Problem whole(variant, forward_only({.seq_q = queries, .seq_k = keys, .fp32_results = true}));
  make_values_positive(whole, uniform);
  const check::Reference reference = whole.reference();
  for_each_configuration(whole, [&] {
    whole.forward();
    errors.push_back(relative_error(whole, reference));
  });
  Decoding cached(variant, {.lengths = {keys}, .queries = {queries}, .fp32_out = true});
  cached.q.set(whole.q.values());
  cached.k.set(whole.k.values());
  cached.v.set(whole.v.values());
  for (const int splits : {1, 16}) {
    cached.options().num_splits = splits;
    cached.run();
    errors.push_back(relative_error(cached, reference));
  }
  return errors;
}

void check_long_context(int queries, const std::vector<int>& lengths) {
  for (const bool uniform : {false, true}) {
    std::vector<double> shortest;
    for (const int keys : lengths) {
      const std::vector<double> errors = errors_at_length(queries, keys, uniform);
      if (shortest.empty()) shortest = errors;
      for (std::size_t path = 0; path < errors.size(); ++path) {
        INFO("uniform values ", uniform, ", keys ", keys, ", path ", path);
        CHECK(errors[path] < 0.01);
        // The slack is half of the last place of a bf16 output.
        CHECK(errors[path] <= shortest[path] + 0x1p-9);
      }
    }
  }
}

void check_wan(std::int64_t tokens, std::int64_t heads) {
  const Variant variant = shared::full().dtype(e4m3);
  Problem p(
      variant,
      forward_only({.batch = 2, .heads = heads, .seq_q = tokens, .memory = Memory::projection}));
  p.scale = variant.scale() / 8;  // diffuse attention
  verify_each_way(p);
  verify_each_way(variant, {.batch = 2, .heads = heads, .seq_q = tokens, .seq_k = 512});
}

void check_decoding(const Variant& variant, int queries) {
  for (const int splits : {1, 3}) {
    Decoding(variant, {.heads = 8,
                       .kv_heads = 2,
                       .lengths = {500, 0, 77},
                       .queries = {queries},
                       .fresh = {queries},
                       .page_size = splits == 1 ? 0 : 16,
                       .splits = splits})
        .verify();
  }
}

}  // namespace

TEST_SUITE_BEGIN("small");

TEST_CASE("fp8 forward over one whole tile") {
  verify_each_way(shared::fp8_causal(), {.seq_q = 128});
}

TEST_CASE("fp8 forward at ragged lengths, with grouped heads and gaps in memory") {
  verify_each_way(shared::fp8_causal(), {.seq_q = 200, .seq_k = 45});
  verify_each_way(shared::fp8_causal(), {.batch = 2,
                                         .heads = 4,
                                         .kv_heads = 2,
                                         .seq_q = 141,
                                         .seq_k = 403,
                                         .memory = Memory::padded});
}

TEST_CASE("fp8 forward takes a column-major V") {
  verify_each_way(
      shared::fp8_causal(),
      {.batch = 2, .heads = 2, .seq_q = 141, .seq_k = 403, .memory = Memory::column_major_v});
}

TEST_CASE("fp8 descales may be absent or shared") {
  Problem p(shared::fp8_causal(), forward_only({.batch = 2, .heads = 2, .seq_q = 70}));
  p.q_descale = {};
  p.k_descale = p.k_descale.view({2, 2}, {0, 1});
  p.v_descale = p.v_descale.view({2, 2}, {0, 0});
  p.verify();
}

TEST_CASE("fp8 forward keeps a packed sequence apart from a neighbour full of NaN") {
  Problem p(
      packed_e5m2(),
      forward_only({.heads = 2, .kv_heads = 1, .cu_seqlens_q = cumulative({100, 0, 100, 150})}));
  p.verify();
  const std::vector<double> clean = p.out.values();
  for (const Array& array : {p.q, p.k, p.v}) array.slice(0, 100, 100).poison();
  p.forward();
  const Array before(p.engine, fp32, p.out.shape());
  before.set(clean);
  CHECK(largest_difference(p.out.slice(0, 0, 100), before.slice(0, 0, 100)) == 0);
  CHECK(largest_difference(p.out.slice(0, 200, 150), before.slice(0, 200, 150)) == 0);
}

TEST_CASE("fp8 queries and keys go with 16-bit values, a window and a capped score") {
  Problem p(shared::window().dtype(e4m3).value_dtype(fp16).score(dsl::softcap(2)),
            forward_only({.heads = 4, .kv_heads = 2, .seq_q = 300}));
  p.scalars = window_sides(150, 9);
  p.verify();
}

TEST_CASE("fp8 partial results chain, with the sink counted once") {
  Problem p(shared::fp8_causal().sinks(true),
            forward_only({.heads = 2, .seq_q = 200, .seq_k = 333, .fp32_results = true}));
  for_each_configuration(p, [&] { verify_in_pieces(p, {.q = {77}, .kv = {70, 260}}); });
}

TEST_CASE("fp8 keeps the small probabilities that carry half of a peaked row") {
  constexpr int kKeys = 2048;
  for (const int peak : {0, 1000, kKeys - 9}) {
    Problem p(shared::fp8_causal(), forward_only({.seq_q = 2, .seq_k = kKeys}));
    make_peaked(p, peak);
    const check::Reference reference = p.reference();
    CHECK(check::read(reference.exact("out"))[0] == doctest::Approx(0.5).epsilon(0.02));
    for_each_configuration(p, [&] {
      p.forward();
      CHECK(relative_error(p, reference) < 0.01);
    });
    Decoding cached(shared::fp8_causal(), {.lengths = {kKeys}, .queries = {2}, .splits = 1});
    make_peaked(cached, peak);
    cached.run();
    CHECK(relative_error(cached, reference) < 0.01);
  }
}

TEST_CASE("the fp8 error does not grow from 1024 to 4096 keys") {
  check_long_context(16, {1024, 4096});
}

TEST_CASE("fp8 decoding") { check_decoding(shared::fp8_causal(), 2); }

TEST_CASE("decoding bf16 queries over an e4m3 cache") { check_decoding(shared::fp8_cache(), 1); }

TEST_CASE("decoding fp16 queries over an e5m2 cache") {
  check_decoding(shared::window().dtype(fp16).key_dtype(e5m2), 3);
}

TEST_SUITE_END();
TEST_SUITE_BEGIN("wide");

TEST_CASE("fp8 forward at each head size, in both types and both orders of V") {
  for (const int size : {64, 80, 128, 256}) {
    for (const DType type : {e4m3, e5m2}) {
      const Variant base =
          (size == 64 || size == 256) == (type == e4m3) ? Variant() : shared::causal();
      for (const Memory memory : {Memory::contiguous, Memory::column_major_v}) {
        verify_each_way(base.dtype(type).head_dim(size),
                        {.heads = 2, .kv_heads = 1, .seq_q = 210, .seq_k = 397, .memory = memory});
      }
    }
  }
}

TEST_CASE("fp8 forward with 16-bit values of their own size, in bhsd") {
  const Variant variant = shared::fp8_causal().value_dtype(bf16).layout(Layout::bhsd);
  verify_each_way(variant.head_dim(192).value_head_dim(128),
                  {.batch = 2, .heads = 2, .seq_q = 300});
  verify_each_way(variant.dtype(e5m2).head_dim(256), {.seq_q = 300});
}

TEST_CASE("fp8 forward with documents, and with a bias and padding") {
  Problem documents(shared::documents().dtype(e4m3), forward_only({.batch = 2, .seq_q = 530}));
  bind_documents(documents, {150, 30, 350});
  verify_each_way(documents);

  Problem biased(shared::biased().dtype(e4m3),
                 forward_only({.batch = 2, .heads = 2, .seq_q = 200}));
  biased.input("bias", {1, 2, 200, 200});
  biased.input("lengths", {2}).set({0, 133});
  verify_each_way(biased);
}

TEST_CASE("fp8 forward over packed sequences with poison around them") {
  Problem p(shared::packed_window().dtype(e4m3).score(dsl::alibi(0.01 * (dsl::head + 1))),
            forward_only({.heads = 4,
                          .kv_heads = 2,
                          .seq_q = 450,
                          .seq_k = 700,
                          .cu_seqlens_q = cumulative({9, 300, 0, 130}),
                          .cu_seqlens_k = cumulative({201, 300, 50, 0})}));
  p.scalars = window_sides(170, 0);
  verify_each_way(p);
}

TEST_CASE("decoding in the other pairs of types") {
  check_decoding(shared::causal().key_dtype(e5m2).head_dim(256), 1);
  check_decoding(shared::fp8_cache().dtype(fp16).head_dim(80), 20);
  check_decoding(shared::causal().dtype(e5m2).head_dim(64), 20);
}

TEST_CASE("fp8 keeps 32768 keys far below an attention sink") { check_under_sink(32768); }

TEST_CASE("fp8 forward with exp, a negative scale and a score that grows along the keys") {
  const Variant variant = shared::fp8_causal().head_dim(64);
  verify_each_way(variant.softmax(Softmax::exp).scale(-0.3), {.seq_q = 300});
  verify_each_way(variant.score(dsl::score - 0.25 * dsl::kv), {.seq_q = 70, .seq_k = 600});
}

TEST_CASE("Wan2.1 in fp8 survives diffuse attention") { check_wan(780, 2); }

TEST_SUITE_END();

TEST_SUITE("large" * doctest::skip(!on_gpu())) {
  TEST_CASE("the fp8 error does not grow from 1024 to 131072 keys") {
    check_long_context(128, {1024, 16384, 131072});
  }

  TEST_CASE("fp8 keeps 131072 keys far below an attention sink") { check_under_sink(131072); }

  TEST_CASE("Wan2.1 in fp8 over three frames") { check_wan(4680, 5); }
}

}  // namespace flashjit::test
