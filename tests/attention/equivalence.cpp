// Two ways to say the same thing give the same result.
#include "tests/attention/common.hpp"

namespace flashjit::test {
namespace {

Description grouped() { return {.batch = 2, .heads = 2, .kv_heads = 1, .seq_q = 150}; }

void run_split(Problem& problem) {
  problem.options().backward_form = BackwardForm::split;
  problem.verify();
}

void check_same_bits(const Variant& variant, Memory memory) {
  Description description = grouped();
  Problem usual(shared::causal(), description);
  description.memory = memory;
  Problem other(variant, description);
  run_split(usual);
  run_split(other);
  for (const auto& entry : other.results()) {
    INFO(entry.first);
    const Array result = entry.first == "lse" ? entry.second : other.by_row(entry.second);
    CHECK(largest_difference(result, usual.results().at(entry.first)) == 0);
  }
}

void check_variants_alike(const Variant& a, const Variant& b, const Description& description) {
  Problem first(a, description);
  Problem second(b, description);
  verify_alike(first, second);
}

void check_configurations_alike(const Variant& variant, const Description& description,
                                const std::map<std::string, int>& config) {
  Problem chosen(variant, description);
  Problem forced(variant, description);
  forced.options().config = config;
  verify_alike(chosen, forced);
}

}  // namespace

TEST_SUITE_BEGIN("small");

TEST_CASE("exp2 and exp") {
  check_variants_alike(shared::causal(), shared::causal().softmax(Softmax::exp), grouped());
}

TEST_CASE("bshd and bhsd") {
  check_same_bits(shared::causal().layout(Layout::bhsd), Memory::contiguous);
}

TEST_CASE("separate tensors and views of one projection") {
  check_same_bits(shared::causal(), Memory::projection);
}

TEST_CASE("grouped and repeated heads") {
  Problem one(shared::causal(), {.heads = 3, .kv_heads = 1, .seq_q = 170});
  Problem three(shared::causal(), {.heads = 3, .seq_q = 170});
  for (int head = 0; head < 3; ++head) {
    three.k.slice(2, head, 1).set(one.k.values());
    three.v.slice(2, head, 1).set(one.v.values());
  }
  one.verify();
  three.verify();
  const check::Reference reference = one.reference();
  for (const auto& entry : one.results()) {
    INFO(entry.first);
    const Array other = three.results().at(entry.first);
    std::vector<double> values = other.values();
    if (entry.first == "dk" || entry.first == "dv") {
      values.assign(values.size() / 3, 0);
      for (int head = 0; head < 3; ++head) {
        const std::vector<double> share = other.slice(2, head, 1).values();
        for (std::size_t i = 0; i < share.size(); ++i) values[i] += share[i];
      }
    }
    CHECK(largest_difference(entry.second.values(), values) <=
          reference.compare(entry.first, entry.second.host()).allowance);
  }
}

TEST_CASE("packed and padded") {
  const std::vector<int> lengths{140, 33};
  const std::vector<int> starts = cumulative(lengths);
  Problem padded(shared::causal(), {.batch = 2, .heads = 2, .seq_q = 140});
  Problem packed(shared::packed_window(), {.heads = 2, .cu_seqlens_q = starts});
  packed.scalars = window_sides(-1, 0);
  // Causal queries never see the padding, and with no gradient of its own it adds none to the keys.
  padded.dout.slice(0, 1, 1).slice(1, 33, 107).fill(0);
  const auto in_padded = [&](const Array& a, int i) {
    return a.slice(0, i, 1).slice(1, 0, lengths[i]);
  };
  const auto in_packed = [&](const Array& a, int i) { return a.slice(0, starts[i], lengths[i]); };
  for (Array Problem::*data :
       std::array<Array Problem::*, 4>{&Problem::q, &Problem::k, &Problem::v, &Problem::dout}) {
    for (const int i : {0, 1}) in_packed(packed.*data, i).set(in_padded(padded.*data, i).values());
  }
  padded.verify();
  packed.verify();
  const check::Reference reference = packed.reference();
  for (const std::string name : {"out", "dq", "dk", "dv"}) {
    INFO(name);
    const Array result = packed.results().at(name);
    for (const int i : {0, 1}) {
      CHECK(largest_difference(in_packed(result, i), in_padded(padded.results().at(name), i)) <=
            reference.compare(name, result.host()).allowance);
    }
  }
}

TEST_CASE("a window as a band and as a dense tensor") {
  Problem band(shared::window(), {.seq_q = 390});
  Problem dense(shared::dense_mask(), {.seq_q = 390});
  band.scalars = window_sides(100, 5);
  dense.input("visible", {390, 390}).generate([](const Extents& at) {
    return at[1] >= at[0] - 100 && at[1] <= at[0] + 5;
  });
  verify_alike(band, dense);
}

TEST_CASE("two tile configurations" * doctest::skip(!on_gpu())) {
  check_configurations_alike(shared::causal(), {.heads = 2, .seq_q = 300, .backward = false},
                             {{"forward.tile_keys", 64}});
}

TEST_SUITE_END();
TEST_SUITE_BEGIN("wide");

TEST_CASE("causal from the library, by hand, and hidden from the analysis") {
  const Description description{.heads = 2, .seq_q = 300, .seq_k = 420};
  for (const std::string_view text : {"q_len - q <= kv_len - kv", "!(kv - kv_len > q - q_len)",
                                      "max(kv, q + kv_len - q_len) == q + kv_len - q_len"}) {
    check_variants_alike(shared::causal(), Variant().mask(text), description);
  }
}

TEST_CASE("a mask and a score of minus infinity") {
  const Expr hidden = dsl::where(dsl::causal(), dsl::score, -dsl::inf);
  check_variants_alike(shared::causal(), Variant().score(hidden), {.seq_q = 420, .seq_k = 300});
}

TEST_CASE("a constant and a run-time window") {
  const Description description{.heads = 2, .seq_q = 600};
  Problem constant(shared::window().mask(dsl::window(255, 0)), description);
  Problem changeable(shared::window(), description);
  changeable.scalars = window_sides(255, 0);
  verify_alike(constant, changeable);
}

TEST_CASE("exp2 and exp with a score function, sinks and a negative scale") {
  const Variant variant = shared::softcapped().head_dim(64).sinks(true).scale(-0.3);
  check_variants_alike(variant, variant.softmax(Softmax::exp), grouped());
}

TEST_CASE("dropout does not depend on the tiles" * doctest::skip(!on_gpu())) {
  check_configurations_alike(shared::causal().dropout(0.3), {.heads = 2, .seq_q = 500},
                             {{"forward.tile_keys", 64}});
}

TEST_SUITE_END();

}  // namespace flashjit::test
