// Scores at their extremes: a dominant key, huge scores, and rows that a finite number hides.
#include <algorithm>
#include <cmath>

#include "tests/attention/common.hpp"

namespace flashjit::test {
namespace {

using doctest::Contains;

constexpr double kLowest = -0x1.FEp127;  // of bf16

/// Query i scores `key` about 18 + i / 16 above the others, whose values are 0.
void check_dominant_key(Problem& p, std::int64_t key) {
  p.scale = 0.125;
  p.q.generate([](const Extents& at) { return at[3] == 0 ? 12 + at[1] % 64 / 24.0 : 0; });
  p.k.generate([&](const Extents& at) { return at[1] == key && at[3] == 0 ? 12 : 0; });
  p.v.generate([&](const Extents& at) { return at[1] == key ? 1.875 : 0; });
  p.dout.fill(1);
  p.forward();
  p.backward();
  CHECK(all_equal(p.out, 1.875));
  CHECK(std::ranges::all_of(p.dq.values(), [](double x) { return std::abs(x) < 1e-3; }));
}

/// The keys repeat, so that each row's maximum is a tie whose size only the residual can tell.
void check_huge_scores(Problem& p, std::initializer_list<int> exponents) {
  const Array keys = p.by_row(p.k);
  const int rows = keys.host().rank - 3;
  for (std::int64_t row = 11; row < keys.shape()[rows]; ++row) {
    keys.slice(rows, row, 1).set(keys.slice(rows, row % 11, 1).values());
  }
  for (const int exponent : exponents) {
    INFO("scores of 2^", exponent);
    p.scale = std::ldexp(0.09F, exponent);
    p.forward();
    p.backward();
    const check::Reference reference = p.reference();
    for (const auto& [name, array] : {std::pair{"out", p.out}, {"dv", p.dv}}) {
      const check::Comparison comparison = reference.compare(name, array.host());
      CHECK_MESSAGE(comparison.error < 0.01 * largest_magnitude(array), comparison.str());
    }
    CHECK(std::isfinite(largest_magnitude(p.dq)));
  }
}

void check_huge_scores_each_way(const Variant& variant, const Description& description) {
  Problem p(variant, description);
  check_huge_scores(p, {24});  // the backward pass finds the residuals
  p.keep_residuals();
  check_huge_scores(p, {20, 32, 70});
  p.options().backward_form = BackwardForm::split;
  check_huge_scores(p, {28});
}

/// With q = 0 every score is 0, so a bias on a whole row changes nothing but its log-sum-exp.
void hide_every_third_row(Problem& p, double bias) {
  p.q.fill(0);
  p.inputs.at("bias").generate([&](const Extents& at) { return at[2] % 3 == 0 ? bias : 0; });
}

/// Binds what shared::biased() reads.
void bind_bias(Operands& p, std::int64_t queries, std::int64_t keys) {
  p.input("bias", {1, 1, queries, keys}).fill(0);
  p.input("lengths", {1}).fill(static_cast<double>(keys));
}

template <class Run>
void check_hidden_rows(Problem& p, Run run) {
  hide_every_third_row(p, 0);
  const check::Reference reference = p.reference();
  for (const double bias : {-1e4, -1e9, kLowest}) {
    hide_every_third_row(p, bias);
    run();
    for (const auto& [name, array] : p.results()) {
      if (name == "lse") continue;
      const check::Comparison comparison = reference.compare(name, array.host());
      CHECK_MESSAGE(comparison.passed(), bias, ": ", comparison.str());
    }
  }
}

void check_hidden_rows(Problem& p) {
  check_hidden_rows(p, [&] {
    p.forward();
    p.backward();
  });
}

}  // namespace

TEST_SUITE_BEGIN("small");

TEST_CASE("a dominant key loses nothing to rounding") {
  Problem one_tile(shared::window(), {.seq_q = 64});
  check_dominant_key(one_tile, 60);
  for (const int key : {0, 150, 299}) {
    Problem p(shared::full(), {.seq_q = 64, .seq_k = 300});
    check_dominant_key(p, key);
  }
}

TEST_CASE("huge scores give the reference's results") {
  check_huge_scores_each_way(shared::causal(), {.seq_q = 70, .seq_k = 200});
}

TEST_CASE("a huge sink beside a scale of 0 leaves no weight") {
  Problem p(shared::causal().sinks(true), {.seq_q = 20});
  p.scale = 0;
  p.sinks.fill(4096);
  p.verify();
}

TEST_CASE("huge scores in decoding, split or not") {
  for (const int splits : {1, 3}) {
    Decoding p(shared::causal(), {.heads = 4, .lengths = {300, 70}, .splits = splits});
    for (const int exponent : {20, 32}) {
      p.scale = std::ldexp(0.09F, exponent);
      p.run();
      const check::Reference reference(p.variant, p.arguments(Side::host));
      CHECK(reference.compare("out", p.out.host()).error == 0);
    }
  }
}

TEST_CASE("a row that a finite number hides has the gradients of an even one") {
  Problem p(shared::biased(), {.seq_q = 70, .seq_k = 150});
  bind_bias(p, 70, 150);
  check_hidden_rows(p);
  p.keep_residuals();
  check_hidden_rows(p);
}

TEST_CASE("such a row's parts count by their numbers of keys") {
  Problem p(shared::biased(), {.seq_q = 9, .seq_k = 150, .fp32_results = true});
  bind_bias(p, 9, 150);
  p.keep_residuals();
  check_hidden_rows(p, [&] { run_in_pieces(p, {.kv = {7, 30}}); });

  for (const double bias : {-1e9, kLowest}) {
    Decoding step(shared::biased(), {.lengths = {300}, .fp32_out = true, .splits = 2});
    bind_bias(step, 1, 300);
    step.inputs.at("bias").fill(bias);
    step.v.generate([](const Extents& at) { return at[1] >= 256 ? 1 : 0; });
    step.q.fill(0);
    step.run();
    CHECK(step.out.values()[0] == doctest::Approx(44.0 / 300));
  }
}

TEST_CASE("fault: a part of such a row without the residual") {
  Problem p(shared::biased(), {.seq_q = 9, .seq_k = 150, .fp32_results = true});
  bind_bias(p, 9, 150);
  hide_every_third_row(p, -0x1p30);
  CHECK_THROWS_WITH_AS(run_in_pieces(p, {.kv = {30}}), Contains("previous.lse is -1073741"),
                       InvalidArgument);

  p.forward();
  BackwardArguments part = p.backward_arguments();
  part.placement.kv.total = 151;
  const auto run = [&] {
    p.upload();
    p.launch(part);
  };
  CHECK_THROWS_WITH_AS(run(), Contains("give lse_residual"), InvalidArgument);
  // Padding has no gradient, and a hidden part beside a visible one has no weight.
  p.dout.generate([](const Extents& at) { return at[1] % 3 == 0 ? 0 : 1; });
  CHECK_NOTHROW(run());
  p.inputs.at("bias").generate([](const Extents& at) { return at[3] < 30 ? -1e9 : 0; });
  verify_in_pieces(p, {.kv = {30}});
}

TEST_SUITE_END();

TEST_SUITE_BEGIN("wide");

TEST_CASE("huge scores in every type and form of kernel") {
  // The scale carries dq's rounding noise beyond fp16's range.
  const Description description{
      .heads = 2, .kv_heads = 1, .seq_q = 200, .seq_k = 700, .fp32_results = true};
  const Variant causal = shared::causal();
  for (const Variant& variant :
       {causal.head_dim(64).dtype(fp16), causal.head_dim(256), causal.head_dim(32).dtype(fp32),
        causal.softmax(Softmax::exp), causal.score("score + 1"), causal.score("score * 3 + 1")}) {
    INFO(variant.to_json());
    check_huge_scores_each_way(variant, description);
  }
}

TEST_CASE("a hidden row gives its bias a gradient, and its sink") {
  Problem p(shared::biased(), {.seq_q = 70, .seq_k = 150});
  bind_bias(p, 70, 150);
  p.differentiate("bias");
  check_hidden_rows(p);

  Problem sunk(shared::biased().sinks(true), {.seq_q = 1, .seq_k = 3});
  bind_bias(sunk, 1, 3);
  for (const Array& ones : {sunk.v, sunk.dout}) ones.fill(1);
  sunk.q.fill(0);
  for (const Array& logits : {sunk.sinks, sunk.inputs.at("bias")}) logits.fill(-0x1p30);
  sunk.forward();
  sunk.backward();
  CHECK(all_equal(sunk.out, 0.75));
  CHECK(all_equal(sunk.dv, 0.25));
  CHECK(sunk.dsinks.values()[0] == doctest::Approx(-0.25 * 0.75 * 64));
}

TEST_SUITE_END();

}  // namespace flashjit::test
