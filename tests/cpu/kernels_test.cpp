// The compiled functions, called directly, against the interpreter and the host's arithmetic.
#include "runtime/cpu/kernels.hpp"

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <cstdint>
#include <limits>
#include <map>
#include <numeric>
#include <random>
#include <vector>

#include <doctest/doctest.h>

#include "flashjit/check.hpp"
#include "flashjit/dsl.hpp"
#include "generator/expr/operations.hpp"

namespace flashjit::detail::cpu {
namespace {

constexpr int kSide = 16;
constexpr std::size_t kCells = kSide * kSide;
constexpr float kInf = std::numeric_limits<float>::infinity();
constexpr float kNan = std::numeric_limits<float>::quiet_NaN();

template <class T>
std::array<T, kSide> integer_edges() {
  constexpr T kMin = std::numeric_limits<T>::min();
  constexpr T kMax = std::numeric_limits<T>::max();
  return {0, 1, -1, 2, -2, 7, -7, 31, 32, 63, 64, -100, kMin, kMin + 1, kMax, kMax / 3};
}

/// Inputs of every type that hold the awkward values, and the tile on which they are read.
class Bench {
 public:
  Bench() {
    add("wide", DType::int64, wide_.data());
    add("middle", DType::int32, middle_.data());
    add("short", DType::int16, short_.data());
    add("byte", DType::int8, bytes_.data());
    add("unsigned", DType::uint8, bytes_.data());
    add("flag", DType::boolean, bytes_.data());
    add("single", DType::fp32, reals_.data());
    add("half", DType::fp16, short_.data());
    add("brain", DType::bf16, short_.data());
    std::ranges::transform(reals_, doubles_.begin(), [](double x) { return x * (1 + 1e-12); });
    add("double", DType::fp64, doubles_.data());
    views_["expected"] = {expected_.data(), {kSide, 1}, {kSide, kSide}};
  }

  [[nodiscard]] const std::vector<Input>& inputs() const { return inputs_; }

  /// Whether the compiled `expr` has the interpreter's value in every cell.
  bool agrees(const Expr& expr) {
    if (expr.type() != ValueType::real64)
      return is_real(expr.type()) ? reals_agree(expr) : integers_agree(expr);
    // A score is fp32, so a double is compared in two parts.
    return reals_agree(dsl::to_float(expr)) &&
           reals_agree(dsl::to_float(expr - dsl::to_float(expr)));
  }

 private:
  void add(const std::string& name, DType dtype, const void* data) {
    inputs_.emplace_back(name, dtype);
    views_[name] = {data, {1}, {kSide}};
  }

  Bindings bind(const Analysis& analysis) const {
    Bindings bindings{};
    for (std::size_t i = 0; i < analysis.inputs.size(); ++i) {
      bindings.inputs[i] = views_.at(analysis.inputs[i].name());
    }
    for (std::size_t i = 0; i < analysis.scalars.size(); ++i) {
      const bool real = analysis.scalars[i].type() == ValueType::real;
      bindings.scalars[i] = real ? fj::ScalarValue{.real = 2.5F} : fj::ScalarValue{.integer = -3};
    }
    return bindings;
  }

  static std::size_t cell(std::size_t i) { return i % kSide * kTileStride + i / kSide; }

  /// By [query][key].
  std::vector<Value> interpret(const Analysis& analysis, const Bindings& bindings,
                               const Expr& expr) {
    Interpreter interpreter(analysis, {&expr, 1});
    std::vector<Value> values;
    for (int q = 0; q < kSide; ++q) {
      for (int kv = 0; kv < kSide; ++kv) {
        values.push_back(interpreter.run({&bindings, place_.sequence, q, kv, reals_[q]})[0]);
      }
    }
    return values;
  }

  bool integers_agree(const Expr& expr) {
    const Expr same = expr == dsl::input<std::int64_t>("expected", 2)(dsl::q, dsl::kv);
    const Analysis analysis = analyse(Variant().mask(same), false, {});
    const Bindings bindings = bind(analysis);
    std::ranges::transform(interpret(analysis, bindings, expr), expected_.begin(), &Value::integer);
    std::vector<std::int32_t> visible(kTileSize);
    std::array<std::int32_t, kMaxLanes> any{};
    variant_kernels(analysis, host_lanes(), counts_)
        .mask(&bindings, &place_, visible.data(), any.data());
    return std::ranges::count(visible, -1) == kCells;
  }

  bool reals_agree(const Expr& expr) {
    const Analysis analysis = analyse(Variant().score(expr), false, {});
    if (!analysis.has_score_function()) return same(expr, dsl::score);
    const Bindings bindings = bind(analysis);
    std::vector<float> scores(kTileSize);
    for (std::size_t i = 0; i < kCells; ++i) scores[cell(i)] = reals_[i / kSide];
    variant_kernels(analysis, host_lanes(), counts_).score(&bindings, &place_, scores.data());
    const std::vector<Value> values = interpret(analysis, bindings, expr);
    for (std::size_t i = 0; i < kCells; ++i) {
      const float actual = scores[cell(i)];
      if (actual != values[i].real && !(std::isnan(actual) && std::isnan(values[i].real)))
        return false;
    }
    return true;
  }

  std::array<std::int64_t, kSide> wide_ = integer_edges<std::int64_t>();
  std::array<std::int32_t, kSide> middle_ = integer_edges<std::int32_t>();
  std::array<std::int16_t, kSide> short_ = integer_edges<std::int16_t>();
  std::array<std::int8_t, kSide> bytes_ = integer_edges<std::int8_t>();
  std::array<float, kSide> reals_{0,      -0.0F, 1,     -1,    0.1F,   2.5F, -7.25F, 3,
                                  1e-40F, 3e9F,  -3e9F, 1e30F, -1e19F, kInf, -kInf,  kNan};
  std::array<double, kSide> doubles_{};
  std::array<std::int64_t, kCells> expected_{};
  std::vector<Input> inputs_;
  std::map<std::string, fj::InputView> views_;
  TilePlace place_{{3, 5, 1000, 70000, 17, 1 << 27}, 0, 0, kSide, kSide};
  CompileCounts counts_;
};

/// Nothing if the operation refuses the operands' types, or is one whose compiled form only comes
/// close to libm's.
std::optional<Expr> try_make(const Operation& operation, std::vector<Expr> operands) {
  const Op op = operation.op;
  if (operation.typing == Typing::given || op == Op::exp || op == Op::exp2 || op == Op::tanh)
    return {};
  operands.resize(operation.arity, operands.back());
  for (const Expr& operand : operands) {
    const bool integers_only =
        operation.typing == Typing::bitwise || operation.typing == Typing::shift;
    if (integers_only && is_real(operand.type())) return {};
  }
  if (op == Op::select) operands[0] = operands[0] != 0;
  const Expr result = make(op, operands);
  // Which of two zeros fminf gives is not specified.
  const bool picks = is_real(result.type()) && (op == Op::min || op == Op::max);
  return picks ? dsl::where(result == 0, 0.0, result) : result;
}

Expr random_expr(std::mt19937& random, const std::vector<Expr>& leaves, const Bench& bench,
                 int depth) {
  const auto pick = [&](const auto& list) { return list[random() % list.size()]; };
  if (depth == 0) return pick(leaves);
  const auto deeper = [&] { return random_expr(random, leaves, bench, depth - 1); };
  if (random() % 5 == 0) return pick(bench.inputs())(dsl::to_int(deeper()));
  while (true) {
    if (const auto expr = try_make(pick(operations()), {deeper(), deeper(), deeper()}))
      return *expr;
  }
}

/// The greatest error, in units of the last place, of a compiled function on [-limit, limit].
double worst_error(const Expr& function, double (*exact)(double), float limit) {
  CompileCounts counts;
  const auto kernel =
      variant_kernels(analyse(Variant().score(function), false, {}), host_lanes(), counts).score;
  std::vector<float> given(kTileSize);
  for (int i = 0; i < kTileSize; ++i)
    given[i] = limit * (2.0F * static_cast<float>(i) / kTileSize - 1);
  std::ranges::copy(std::array{kInf, -kInf, kNan, 1e30F, -1e30F, 1e-30F}, given.begin());
  std::vector<float> results = given;
  const Bindings bindings{};
  const TilePlace place{{}, 0, 0, kTileKeys, kTileStride};
  kernel(&bindings, &place, results.data());
  double worst = 0;
  for (int i = 0; i < kTileSize; ++i) {
    const double expected = exact(given[i]);
    const auto rounded = static_cast<float>(expected);
    if (results[i] == rounded || (std::isnan(results[i]) && std::isnan(rounded))) continue;
    const double unit = std::nextafter(std::fabs(rounded), kInf) - std::fabs(rounded);
    const double error = std::fabs(results[i] - expected) / unit;
    worst = std::isnan(error) ? kInf : std::max(worst, error);
  }
  return worst;
}

TEST_CASE("every operation has the interpreter's value on the edges of every width") {
  Bench bench;
  for (const Input& input : bench.inputs()) {
    CAPTURE(input.name());
    CHECK(bench.agrees(input(dsl::q - 3 * dsl::kv)));
    const DType type = input.dtype();
    if (type != DType::int64 && type != DType::int16 && type != DType::fp32 &&
        type != DType::boolean)
      continue;
    CHECK(bench.agrees(dsl::to_int(input(dsl::q))));
    CHECK(bench.agrees(dsl::to_float(input(dsl::q))));
    for (const Operation& operation : operations()) {
      if (operation.typing == Typing::real && type != DType::fp32) continue;
      const auto expr = try_make(operation, {input(dsl::q), input(dsl::kv), dsl::q});
      if (expr) CHECK_MESSAGE(bench.agrees(*expr), expr->str());
    }
  }
}

TEST_CASE("every operation has the interpreter's value on doubles") {
  Bench bench;
  const Input input = dsl::input<double>("double");
  const Expr x = dsl::to_double(input(dsl::q));
  CHECK(bench.agrees(dsl::to_int(x)));
  CHECK(bench.agrees(dsl::to_double(dsl::input<std::int64_t>("wide")(dsl::kv))));
  for (const Operation& operation : operations()) {
    const auto expr = try_make(operation, {x, input(dsl::kv), dsl::q});
    if (expr) CHECK_MESSAGE(bench.agrees(*expr), expr->str());
  }
}

TEST_CASE("random expressions have the interpreter's values") {
  using namespace dsl;
  Bench bench;
  std::vector<Expr> leaves{q,
                           kv,
                           q,
                           kv,
                           batch,
                           head,
                           q_len,
                           kv_len,
                           q_start,
                           kv_start,
                           3,
                           -1,
                           0.5,
                           std::int64_t{1} << 40,
                           scalar<int>("count"),
                           scalar<float>("factor")};
  for (const Input& input : bench.inputs()) leaves.insert(leaves.end(), {input(q), input(kv)});
  std::mt19937 random(7);
  for (int round = 0; round < 150; ++round) {
    Expr expr = random_expr(random, leaves, bench, 3);
    if (round % 2 == 0) expr = to_int(expr) + kv;
    if (round % 6 == 1) expr = expr * score;
    CHECK_MESSAGE(bench.agrees(expr), expr.str());
  }
}

TEST_CASE("the vectorised exp, exp2 and tanh are good to three units in the last place") {
  for (const float limit : {0.7F, 9.0F, 160.0F}) {
    CAPTURE(limit);
    CHECK(worst_error(dsl::exp(dsl::score), std::exp, limit) < 3);
    CHECK(worst_error(dsl::exp2(dsl::score), std::exp2, limit) < 3);
    CHECK(worst_error(dsl::tanh(dsl::score), std::tanh, limit) < 3);
  }
}

TEST_CASE("16-bit floats widen exactly and narrow to the nearest, ties to even") {
  constexpr std::int64_t kCount = 0xffff;  // no multiple of a vector
  CompileCounts counts;
  const TileKernels kernels = tile_kernels(host_lanes(), counts);
  for (const auto& [dtype, type] :
       {std::pair{fp16, fj::FloatType::fp16}, {bf16, fj::FloatType::bf16}}) {
    std::vector<std::uint16_t> stored(kCount);
    std::iota(stored.begin(), stored.end(), 0);
    const Tensor tensor(stored.data(), dtype, {kCount});
    const auto equals_stored = [&](const auto& values) {
      return std::ranges::equal(values, check::read(tensor), [](double a, double b) {
        return a == b || (std::isnan(a) && std::isnan(b));
      });
    };
    std::vector<float> wide(kCount);
    kernels.widen.at(static_cast<int>(type))(stored.data(), 0, wide.data(), 0, 1, kCount);
    CHECK(equals_stored(wide));

    for (const double fraction : {0.25, 0.5, 0.75}) {
      std::vector<float> between(kCount, std::bit_cast<float>(0x7fffffffU));
      for (std::size_t i = 1; i < kCount; ++i) {
        between[i] = static_cast<float>(wide[i - 1] * (1 - fraction) + wide[i] * fraction);
      }
      check::write(std::vector<double>(between.begin(), between.end()), tensor);
      const std::vector<double> expected = check::read(tensor);
      std::ranges::fill(stored, 0);
      kernels.narrow.at(static_cast<int>(type))(between.data(), 0, stored.data(), 0, 1, kCount);
      CHECK(equals_stored(expected));
    }
  }
}

}  // namespace
}  // namespace flashjit::detail::cpu
