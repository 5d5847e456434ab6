#include <cmath>
#include <string>
#include <unordered_map>
#include <vector>

#include <doctest/doctest.h>

#include "flashjit/dsl.hpp"
#include "flashjit/error.hpp"
#include "generator/analysis/analysis.hpp"
#include "tests/analysis/random.hpp"

namespace flashjit::testing {
namespace {

using detail::make;
using detail::Op;
using dsl::score;
using Names = std::vector<std::string>;
/// The value of `score` and of each load.
using Point = std::unordered_map<const detail::Node*, double>;

const Input bias = dsl::input<float>("bias");

double operation_in_double(const detail::Node& node, const std::vector<double>& x) {
  const double a = x.front();
  const double b = x.back();
  switch (node.op) {
    case Op::add: return a + b;
    case Op::subtract: return a - b;
    case Op::multiply: return a * b;
    case Op::divide: return a / b;
    case Op::floor_divide: return std::floor(a / b);
    case Op::modulo: return a - b * std::floor(a / b);
    case Op::negate: return -a;
    case Op::abs: return std::abs(a);
    case Op::min: return std::fmin(a, b);
    case Op::max: return std::fmax(a, b);
    case Op::pow: return std::pow(a, b);
    case Op::exp: return std::exp(a);
    case Op::exp2: return std::exp2(a);
    case Op::log: return std::log(a);
    case Op::log2: return std::log2(a);
    case Op::sqrt: return std::sqrt(a);
    case Op::tanh: return std::tanh(a);
    case Op::sin: return std::sin(a);
    case Op::cos: return std::cos(a);
    case Op::erf: return std::erf(a);
    case Op::floor: return std::floor(a);
    case Op::less: return a < b ? 1 : 0;
    case Op::less_equal: return a <= b ? 1 : 0;
    case Op::equal: return a == b ? 1 : 0;
    case Op::not_equal: return a != b ? 1 : 0;
    case Op::bit_and: return a * b;
    case Op::bit_or: return std::fmax(a, b);
    case Op::bit_not: return 1 - a;
    case Op::select: return a != 0 ? x[1] : b;
    default: throw InternalError("no double form of this operation");
  }
}

double in_double(const Expr& root, Point values) {
  for (const Expr& expr : detail::topological_order({&root, 1})) {
    const detail::Node& node = detail::node_of(expr);
    if (values.contains(&node)) continue;
    std::vector<double> operands;
    for (const Expr& operand : node.operands)
      operands.push_back(values.at(&detail::node_of(operand)));
    const double leaf =
        node.type == ValueType::real ? node.real : static_cast<double>(node.integer);
    values[&node] = operands.empty() ? leaf : operation_in_double(node, operands);
  }
  return values.at(&detail::node_of(root));
}

detail::Derivative derive(const Expr& function, const Names& gradients = {}) {
  return detail::analyse(Variant{}.score(function), true, gradients).derivative.value();
}

double slope_at(const Expr& function, double value) {
  return in_double(derive(function).by_score, {{&detail::node_of(score), value}});
}

Expr random_function(Random& random, int depth) {
  const auto next = [&] { return random_function(random, depth - 1); };
  switch (depth > 0 ? random.between(1, 8) : 0) {
    case 0:
    case 1:
      return random.pick<Expr>(
          {score, score, bias(dsl::q), bias(dsl::kv), random.between(1, 12) / 4.0});
    case 2: return make(Op::select, {make(Op::less, {next(), next()}), next(), next()});
    case 3:
    case 4:
      return make(random.pick({Op::negate, Op::abs, Op::exp, Op::exp2, Op::log, Op::log2, Op::sqrt,
                               Op::tanh, Op::sin, Op::cos, Op::erf, Op::floor}),
                  {next()});
    default:
      return make(random.pick({Op::add, Op::subtract, Op::multiply, Op::divide, Op::pow, Op::min,
                               Op::max, Op::modulo}),
                  {next(), next()});
  }
}

/// Nothing at a kink, a jump, the root of 0, or where a step on the way is not finite.
std::optional<double> finite_difference(const Expr& function, Point point, const Expr& by) {
  constexpr double kStep = 1e-6;
  for (const Expr& part : detail::topological_order({&function, 1})) {
    if (!(std::abs(in_double(part, point)) < 1e3)) return std::nullopt;
    const detail::Node& node = detail::node_of(part);
    const bool root = node.op == Op::pow || node.op == Op::sqrt;
    if (root && in_double(node.operands[0], point) == 0) return std::nullopt;
  }
  const double middle = in_double(function, point);
  point[&detail::node_of(by)] += kStep;
  const double after = (in_double(function, point) - middle) / kStep;
  point[&detail::node_of(by)] -= 2 * kStep;
  const double before = (middle - in_double(function, point)) / kStep;
  if (!(std::abs(after - before) < 1e-3)) return std::nullopt;
  return (after + before) / 2;
}

TEST_CASE("the derivatives of random score functions match finite differences") {
  int compared = 0;
  for (unsigned seed = 0; seed < 500; ++seed) {
    Random random(seed);
    const Expr function = random_function(random, 3) + score * bias(dsl::q);
    const detail::Derivative derivative = derive(function, {"bias"});
    Point point;
    for (const Expr& leaf : {score, bias(dsl::q), bias(dsl::kv)}) {
      point[&detail::node_of(leaf)] = random.between(-10000, 25000) / 10007.0;
    }
    for (const Expr& by : {score, bias(dsl::q), bias(dsl::kv)}) {
      Expr slope = detail::same(by, score) ? derivative.by_score : 0.0;
      for (const detail::LoadDerivative& term : derivative.by_loads) {
        if (detail::same(term.load, by)) slope = term.factor;
      }
      const std::optional<double> expected = finite_difference(function, point, by);
      if (!expected) continue;
      ++compared;
      CHECK_MESSAGE(in_double(slope, point) == doctest::Approx(*expected).epsilon(1e-5),
                    function.str(), " by ", by.str());
    }
  }
  CHECK(compared > 1000);
}

TEST_CASE("a branch that is not taken adds no NaN to the derivative") {
  CHECK(slope_at(dsl::where(score > 0, dsl::sqrt(score), 2 * score), -1) == 2);
  CHECK(slope_at(dsl::where(score > 0, dsl::log(score), -dsl::inf), 0) == 0);
  CHECK(slope_at(dsl::sqrt(dsl::max(score, 0)), -1) == 0);
  CHECK(slope_at(dsl::sqrt(dsl::where(score > 0, score, 0)) + score, -1) == 1);
  CHECK(slope_at(dsl::max(dsl::log(score), score), -1) == 1);
  CHECK(slope_at(dsl::sigmoid(score), -1e4) == 0);
}

TEST_CASE("ties and kinks have the slopes that PyTorch gives them") {
  CHECK(slope_at(dsl::abs(score), 0) == 0);
  CHECK(slope_at(dsl::max(score, 1), 1) == 0.5);
  CHECK(slope_at(dsl::min(score, 3 * score), 0) == 2);
  CHECK(slope_at(dsl::clamp(score, -1, 1), -1) == 1);
  CHECK(slope_at(dsl::clamp(score, -1, 1), 1) == 1);
  CHECK(slope_at(dsl::clamp(score, -1, 1), 2) == 0);
  CHECK(slope_at(dsl::pow(score, 0.0) + score, 0) == 1);
}

TEST_CASE("the cap cancels from softcap's derivative, which reuses the forward tanh") {
  for (const Expr& cap : {Expr(30.0), Expr(dsl::scalar<float>("cap"))}) {
    const Expr t = dsl::tanh(score / cap);
    CHECK(derive(dsl::softcap(cap)).by_score.str() == (1.0 - t * t).str());
  }
  CHECK(explain_derivative(Variant{}.score(dsl::alibi(bias(dsl::head)))) == Expr(1.0).str());
  CHECK(explain_derivative(Variant{}.score(bias(dsl::kv))) == Expr(0.0).str());
}

TEST_CASE("a gradient that does not exist is refused by name") {
  const Expr b = bias(dsl::kv);
  const auto refused = [](const Expr& function, const Names& gradients, const char* words) {
    const Variant variant = Variant{}.mask(dsl::input<float>("gate")(dsl::q) > 0).score(function);
    CHECK_THROWS_WITH_AS(detail::analyse(variant, true, gradients), doctest::Contains(words),
                         InvalidArgument);
  };
  refused(score + b, {"bais"}, "'bais': the variant has no such input; its inputs are 'gate'");
  refused(score + b, {"gate"}, "'gate': only the mask reads it");
  refused(score + b, {"bias", "bias"}, "'bias' is asked for twice");
  refused(score + dsl::input<int>("ids")(dsl::q), {"ids"}, "'ids': it is int32");
  for (const Expr& step : {b > 0, dsl::to_int(b), dsl::floor(b), dsl::floor_div(b, 2),
                           dsl::input<float>("table")(dsl::to_int(b))}) {
    refused(score + step, {"bias"}, "'bias': the score function reads it only through");
  }
  const Variant stepped = Variant{}.score(dsl::floor(score));
  refused(stepped.score(), {}, "'score': the score function reads it only through");
  CHECK_FALSE(detail::analyse(stepped, false, {}).derivative.has_value());
  CHECK_THROWS_WITH_AS(detail::analyse(Variant{}.score(score + b), false, Names{"bias"}),
                       doctest::Contains("needs the backward pass"), InvalidArgument);
}

}  // namespace
}  // namespace flashjit::testing
