// Score functions whose reads and gradients take each of the kernels' ways.
#include <algorithm>
#include <cmath>

#include <fmt/core.h>

#include "tests/attention/common.hpp"

namespace flashjit::test {
namespace {

Variant narrow() { return Variant().head_dim(64); }
Variant biased(DType type, std::string_view indices, int rank) {
  return narrow()
      .declare(Input("bias", type, rank))
      .score(fmt::format("score + bias[{}]", indices));
}

void train(Problem& p, const std::string& name, const Extents& shape, double deviation = 1) {
  p.input(name, shape).fill_normal(shape.size() + name.size(), deviation);
  p.differentiate(name);
}

/// A slope, a gate on each side, and a table by distance.
constexpr std::string_view kOneAxis =
    "score + slopes[head] * (kv - q) + gates[batch, head, q] - gates[batch, head, kv] + "
    "table[head, clamp((kv - q + 9) // 3, 0, 40)]";

void train_one_axis(Problem& p) {
  const Description& d = p.description;
  train(p, "slopes", {d.heads}, 0.01);
  train(p, "gates", {d.batch, d.heads, std::max(d.seq_q, d.seq_k)});
  train(p, "table", {d.heads, 41});
}

void verify_image_tables(const Variant& base, bool deterministic) {
  const Variant variant =
      base.declare(Scalar("w", ValueType::integer))
          .declare(Scalar("centre", ValueType::integer))
          .score(
              "score + table[head, q // w - kv // w + centre, q % w - kv % w + w - 1] + "
              "rows[batch, head, q, kv // w]");
  struct Image {
    std::int64_t width, centre, table_rows;
  };
  // A warp's keys lie in one row of the image, or in several; then indices are negative or clamped.
  for (const auto [width, centre, table_rows] : {Image{32, 4, 9}, {14, 10, 21}, {14, 2, 9}}) {
    INFO(width, " ", centre);
    Problem p(variant, {.seq_q = 150, .seq_k = 141});
    p.options().deterministic = deterministic;
    p.scalars = {{"w", width}, {"centre", centre}};
    train(p, "table", {p.description.heads, table_rows, 2 * width - 1});
    train(p, "rows", {1, p.description.heads, 150, 11});
    p.verify();
    if (deterministic) check_repeatable(p, 3);
  }
}

}  // namespace

TEST_SUITE_BEGIN("small");

TEST_CASE("scores: values for each head, query, key and diagonal, and their gradients") {
  Problem p(narrow().score(kOneAxis),
            {.batch = 2, .heads = 2, .kv_heads = 1, .seq_q = 150, .seq_k = 270});
  train_one_axis(p);
  p.verify();
}

TEST_CASE("scores: tables by row and column of an image, and for each query") {
  verify_image_tables(narrow(), false);
}

TEST_CASE("scores: a bias in any arrangement of memory") {
  const Variant variant = shared::biased();
  for (const int arrangement : {0, 1, 2, 3}) {
    INFO(arrangement);
    Problem p(variant,
              {.batch = 2, .heads = 2, .seq_q = 70, .seq_k = arrangement == 1 ? 141 : 136});
    p.input("lengths", {2}).fill(141);
    // Aligned, with odd rows, transposed, and too short, so that its last key repeats.
    const Extents shapes[] = {{2, 2, 70, 136}, {2, 2, 70, 141}, {2, 2, 136, 70}, {2, 1, 64, 128}};
    Array& bias = p.input("bias", shapes[arrangement]);
    if (arrangement == 2) bias = bias.transposed(2, 3);
    for (const DType type : {fp32, bf16}) {
      p.differentiate("bias", type);
      p.verify();
    }
  }
}

TEST_CASE("scores: each row's greatest") {
  // With q = 0 the scores are the function's own.
  const Variant variant = narrow()
                              .max_score(true)
                              .sinks(true)
                              .mask(dsl::causal())
                              .score("score + heights[kv] - 0.25 * q");
  const auto expected = [](const Array& heights, std::int64_t q, std::int64_t keys) {
    const std::vector<double> all = heights.values();
    return keys <= 0
               ? kMinusInfinity
               : *std::max_element(all.begin(), all.begin() + keys) - 0.25 * static_cast<double>(q);
  };
  const auto bind = [](Operands& p) {
    p.q.fill(0);
    p.sinks.fill(100);
    p.input("heights", {300}).generate([](const Extents& at) {
      return at[0] * 37 % 101 / 8.0 + std::floor(at[0] / 16.0);
    });
    p.upload();
    return Array(p.engine, fp32, p.lse.shape());
  };

  Problem p(variant, {.heads = 2, .seq_q = 310, .seq_k = 300, .backward = false});
  ForwardArguments call = p.forward_arguments();
  const Array greatest = bind(p);
  call.inputs = p.forward_arguments().inputs;
  call.max_score = {};
  CHECK_THROWS_WITH_AS(p.launch(call), doctest::Contains("max_score is missing"), InvalidArgument);
  call.max_score = greatest.device();
  p.launch(call);
  greatest.fetch();
  const std::vector<double> rows = greatest.values();
  for (int i = 0; i < 2 * 310; ++i)
    REQUIRE(rows[i] == expected(p.inputs["heights"], i % 310, i % 310 - 9));

  for (const int splits : {3, 0}) {
    CAPTURE(splits);
    Decoding d(variant, {.heads = 2, .lengths = {300, 1, 0}, .queries = {2}, .splits = splits});
    const Array decoded = bind(d);
    DecodeArguments request = d.arguments();
    request.max_score = decoded.device();
    d.launch(request);
    decoded.fetch();
    for (int i = 0; i < 12; ++i) {
      CHECK(decoded.values()[i] ==
            expected(d.inputs["heights"], i % 2, d.requests.lengths[i / 4] - 1 + i % 2));
    }
  }
}

TEST_CASE("scores: tiles that a bias hides are skipped") {
  // Long enough to repay the table, but nearly all hidden.
  Problem p(shared::biased(), {.heads = 16, .seq_q = 64, .seq_k = 16384, .backward = false});
  p.input("lengths", {1}).fill(16384);
  p.input("bias", {1, 1, 64, 16384}).generate([](const Extents& at) {
    return at[3] < 100 || (at[2] == 5 && at[3] == 9001) ? 0.5 : kMinusInfinity;
  });
  p.verify();
  if (p.engine.device() == DeviceKind::cpu) return;
  const std::vector<double> clean = p.out.values();
  p.v.slice(1, 1024, 7000).poison();
  p.forward();
  CHECK(largest_difference(p.out.values(), clean) == 0);
}

TEST_CASE("scores: a cap may have any size and either sign, also where scores reach it") {
  for (const double cap : {0.5, -3.0, 5000.0, 1e-25, 1e30}) {
    CAPTURE(cap);
    Problem p(shared::softcapped(), {.seq_q = 70, .seq_k = 200});
    p.scalars = {{"cap", cap}};
    p.q.slice(1, 3, 1).fill(16);
    p.k.slice(1, 40, 2).fill(16);
    p.verify();
  }
}

TEST_SUITE_END();
TEST_SUITE_BEGIN("wide");

TEST_CASE("scores: the greatest has the cap in it") {
  for (const double cap : {2.0, -2.0}) {
    Problem p(narrow().score("scalar cap: float; cap * tanh(score)").max_score(true),
              {.seq_q = 200, .backward = false});
    p.scalars = {{"cap", cap}};
    p.q.fill(1);
    p.k.generate([](const Extents& at) { return at[1] == 7 ? 0.125 : -0.25; });
    p.forward();
    const double expected = std::max(cap * std::tanh(1.0), cap * std::tanh(-2.0));
    for (const double row : p.max_score.values())
      REQUIRE(row == doctest::Approx(expected).epsilon(1e-3));
  }
}

TEST_CASE("scores: the greatest of plain products, on every kind of forward kernel") {
  for (const Variant& variant :
       {Variant(), narrow(), Variant().head_dim(256), narrow().dtype(fp32).scale(-0.5)}) {
    // Enough tiles for stream-K.
    Problem p(variant.max_score(true), {.heads = 16, .seq_q = 2200, .backward = false});
    p.q.generate([](const Extents& at) { return at[3] == 0 ? at[1] % 5 - 2 : 0; });
    p.k.generate([](const Extents& at) { return at[3] == 0 && at[1] == 100 * at[2] ? 2 : -1; });
    p.forward();
    const std::vector<double> rows = p.max_score.values();
    for (int i = 0; i < 16 * 2200; ++i) {
      const double q = variant.scale() * (i % 2200 % 5 - 2);
      REQUIRE(rows[i] == doctest::Approx(std::max(2 * q, -q)).epsilon(1e-6));
    }
  }
}

TEST_CASE("scores: hidden tiles have gradients of zero") {
  for (const Extents& shape : {Extents{1, 1, 1024, 1024}, {2, 8, 1024, 1024}}) {
    Problem p(biased(bf16, "batch, head, q, kv", 4), {.batch = 2, .heads = 8, .seq_q = 1024});
    p.input("bias", shape).generate([](const Extents& at) {
      return (at[2] / 200 + at[3] / 300 + at[1]) % 3 == 0 || at[2] > 900
                 ? kMinusInfinity
                 : std::sin(at[2] + 2 * at[3]);
    });
    p.differentiate("bias", bf16);
    p.verify();
  }
  Problem p(narrow().score("where(abs(q - kv) % 512 < 100, score, -inf)"),
            {.heads = 16, .seq_q = 1024});
  verify_both_forms(p);
}

TEST_CASE("scores: one-axis values with every kind of kernel") {
  for (const Variant& base :
       {Variant().mask(dsl::causal()), Variant().head_dim(256), narrow().dtype(fp32),
        Variant().head_dim(96).dtype(fp16).dropout(0.2)}) {
    Problem p(base.score(kOneAxis), {.heads = 3, .seq_q = 333, .seq_k = 401});
    train_one_axis(p);
    p.verify();
    p.options().deterministic = true;
    p.verify();
    check_repeatable(p, 3);
  }
}

TEST_CASE("scores: tables of an image with every kind of kernel") {
  for (const Variant& base :
       {narrow(), Variant().mask(dsl::causal()), Variant().head_dim(256), narrow().dtype(fp32)}) {
    verify_image_tables(base, false);
    verify_image_tables(base, true);
  }
}

TEST_CASE("scores: values that multiply the score") {
  for (const int head_dim : {64, 128, 192}) {
    Problem p(Variant().head_dim(head_dim).score("score * (1 + temperatures[head]) * exp(gains[q] "
                                                 "+ decays[kv]) * cos(rates[abs(q - kv)])"),
              {.heads = 2, .seq_q = 260, .seq_k = 300});
    train(p, "temperatures", {2}, 0.2);
    for (const char* name : {"gains", "decays", "rates"}) train(p, name, {300}, 0.2);
    p.verify();
  }
}

TEST_CASE("scores: a factor that overflows with the scale leaves a score of zero alone") {
  const Variant variant = narrow().scale(16).declare(Scalar("factor", ValueType::real));
  for (const double factor : {1e38, -1e38, 1e-30, 0.0}) {
    CAPTURE(factor);
    Problem p(variant.score("tanh(score * factor)"), {.seq_q = 70, .seq_k = 90, .backward = false});
    p.scalars = {{"factor", factor}};
    p.q.slice(1, 3, 1).fill(0);
    p.verify();
  }
}

TEST_CASE("scores: biases of every type, shared by the batch or the heads") {
  for (const DType type : {bf16, fp16, fp32}) {
    for (const int head_dim : {32, 128, 256}) {
      Problem p(biased(type, "batch, head, q, kv", 4).head_dim(head_dim),
                {.batch = 2, .heads = 2, .seq_q = 200, .seq_k = 328});
      for (const Extents& shape : {Extents{2, 2, 200, 328}, {1, 2, 200, 328}, {2, 1, 200, 328}}) {
        p.input("bias", shape);
        p.options().input_gradients.clear();
        p.dinputs.clear();
        p.differentiate("bias", type);
        p.verify();
      }
    }
  }
}

TEST_CASE("scores: tiles that start elsewhere, or are read by a function of the query") {
  for (const char* indices : {"q, kv + 8", "q // 2, kv - 3", "kv, q"}) {
    Problem p(biased(bf16, indices, 2).mask(dsl::causal()), {.heads = 2, .seq_q = 264});
    train(p, "bias", {272, 272});
    p.verify();
    p.options().deterministic = true;
    p.verify();
    check_repeatable(p, 2);
  }
}

TEST_CASE("scores: a tile of truth values") {
  Problem p(narrow()
                .declare(Input("near", DType::boolean, 2))
                .score("where(near[q, kv], score + 2, score)"),
            {.seq_q = 200, .seq_k = 304});
  p.input("near", {200, 304}).generate([](const Extents& at) { return at[0] * at[1] % 3 == 0; });
  p.verify();
}

TEST_CASE("scores: tables by the rows and columns of an image") {
  Problem p(narrow().score("score + table[head, q // 14 - kv // 14 + 13, q % 14 - kv % 14 + 13] + "
                           "rows[q, kv // 14]"),
            {.heads = 2, .seq_q = 196});
  train(p, "table", {2, 27, 27});
  train(p, "rows", {196, 14});
  p.verify();
}

TEST_SUITE_END();

}  // namespace flashjit::test
