#include "generator/analysis/derivative.hpp"

#include <algorithm>
#include <cmath>
#include <numbers>
#include <optional>
#include <utility>
#include <vector>

#include "generator/analysis/algebra.hpp"
#include "generator/expr/symbols.hpp"
#include "support/fail.hpp"

namespace flashjit::detail {
namespace {

// Each takes a pass over the function, and a sum in the kernel.
constexpr std::size_t kMaxDifferentiatedLoads = 256;

/// A derivative: a product where `live` holds, and exactly 0 elsewhere. Applying the condition
/// last keeps out a NaN or an infinity from a branch not taken, be it before or after the branch.
/// The factors are kept apart so that they can cancel, as the cap does in `cap * tanh(x / cap)`.
class Slope {
 public:
  Slope() = default;
  Slope(const Expr& value, Expr live) : live_(std::move(live)) { include(value, false); }

  [[nodiscard]] Slope times(const Expr& factor) const {
    Slope result = *this;
    result.include(factor, false);
    return result;
  }
  [[nodiscard]] Slope over(const Expr& divisor) const {
    Slope result = *this;
    result.include(divisor, true);
    return result;
  }
  [[nodiscard]] Slope only_if(const Expr& condition) const {
    Slope result = *this;
    result.live_ = both(live_, condition);
    return result;
  }

  [[nodiscard]] static Slope zero() { return Slope().only_if(false); }
  [[nodiscard]] bool is_zero() const { return is_false(live_); }
  [[nodiscard]] const Expr& live() const { return live_; }
  [[nodiscard]] Expr value() const { return choose(live_, product(), 0.0); }

  [[nodiscard]] Expr product() const {
    Expr result = coefficient_;
    for (const Expr& factor : factors_) result = result * factor;
    for (const Expr& divisor : divisors_) result = result / divisor;
    return result;
  }

 private:
  // Every sum multiplies its terms out anew, so a long list would cost quadratic time and code.
  static constexpr std::size_t kMaxApart = 16;

  void include(const Expr& value, bool divides) {
    if (factors_.size() + divisors_.size() >= kMaxApart) *this = Slope(product(), live_);
    if (const Node& node = node_of(value);
        node.op == Op::constant && node.type == ValueType::real) {
      const double folded = divides ? coefficient_ / node.real : coefficient_ * node.real;
      if (std::abs(folded) > 0x1p-100 && std::abs(folded) < 0x1p100) {
        coefficient_ = folded;
        return;
      }
    }
    std::vector<Expr>& others = divides ? factors_ : divisors_;
    const auto twin = std::ranges::find_if(others, [&](const Expr& x) { return same(x, value); });
    if (twin != others.end()) {
      others.erase(twin);
    } else {
      (divides ? divisors_ : factors_).push_back(value);
    }
  }

  double coefficient_ = 1;
  std::vector<Expr> factors_;
  std::vector<Expr> divisors_;
  Expr live_ = true;
};

Slope sum(const Slope& a, const Slope& b) {
  if (a.is_zero()) return b;
  if (b.is_zero()) return a;
  if (same(a.live(), b.live())) return {a.product() + b.product(), a.live()};
  return {a.value() + b.value(), either(a.live(), b.live())};
}

Slope selection(const Expr& condition, const Slope& then, const Slope& otherwise) {
  if (otherwise.is_zero()) return then.only_if(condition);
  if (then.is_zero()) return otherwise.only_if(negation(condition));
  return {choose(condition, then.product(), otherwise.product()),
          choose(condition, then.live(), otherwise.live())};
}

/// The slopes of all nodes of a function by one of them.
class Differentiator {
 public:
  Differentiator(const Expr& function, const Expr& by) {
    for (const Expr& expr : topological_order({&function, 1})) {
      Slope slope = same(expr, by) ? Slope() : chain(expr);
      if (!slope.is_zero()) slopes_.emplace(expr, std::move(slope));
    }
  }

  [[nodiscard]] Slope operator()(const Expr& expr) const {
    const auto found = slopes_.find(expr);
    return found == slopes_.end() ? Slope::zero() : found->second;
  }

 private:
  /// For a min or a max. A NaN operand loses, as it does in the value.
  static Expr first_is_taken(const Node& node) {
    const Expr& a = node.operands[0];
    const Expr& b = node.operands[1];
    return either(node.op == Op::min ? a <= b : b <= a, is_nan(b));
  }

  /// Ties go as in PyTorch: a clamp passes its argument's slope whole; min and max share it.
  [[nodiscard]] Slope extremum(const Node& node) const {
    const Expr& a = node.operands[0];
    const Expr& b = node.operands[1];
    if (const Node& inner = node_of(a); node.op == Op::min && inner.op == Op::max) {
      const Slope raised =
          selection(first_is_taken(inner), (*this)(inner.operands[0]), (*this)(inner.operands[1]));
      return selection(first_is_taken(node), raised, (*this)(b));
    }
    const Expr tie = a == b;
    const Slope first = (*this)(a).only_if(first_is_taken(node));
    const Slope second = (*this)(b).only_if(either(tie, negation(first_is_taken(node))));
    return sum(first, second).times(choose(tie, 0.5, 1.0));
  }

  [[nodiscard]] Slope chain(const Expr& result) const {
    const Node& node = node_of(result);
    const auto varies = [&](const Expr& operand) { return slopes_.contains(operand); };
    if (!is_real(node.type) || std::ranges::none_of(node.operands, varies)) {
      return Slope::zero();
    }
    const Expr& a = node.operands.front();
    const Expr& b = node.operands.back();
    const Slope da = (*this)(a);
    const Slope db = (*this)(b);
    switch (node.op) {
      case Op::add: return sum(da, db);
      case Op::subtract: return sum(da, db.times(-1.0));
      case Op::multiply: return same(a, b) ? da.times(2.0).times(a) : sum(da.times(b), db.times(a));
      case Op::divide: return sum(da.over(b), db.times(-1.0).times(result).over(b));
      case Op::modulo: return sum(da, db.times(-1.0).times(make(Op::floor_divide, {a, b})));
      case Op::negate: return da.times(-1.0);
      case Op::abs: return da.times(choose(a < 0.0, -1.0, 1.0)).only_if(a != 0.0);
      case Op::min:
      case Op::max: return extremum(node);
      case Op::pow:
        return sum(da.times(b).times(make(Op::pow, {a, b - 1.0})).only_if(b != 0.0),
                   db.times(result).times(make(Op::log, {a})).only_if(a != 0.0 || b < 0.0));
      case Op::exp: return da.times(result);
      case Op::exp2: return da.times(std::numbers::ln2).times(result);
      case Op::expm1: return da.times(make(Op::exp, {a}));
      case Op::log: return da.over(a);
      case Op::log2: return da.times(std::numbers::log2e).over(a);
      case Op::log10: return da.times(std::numbers::log10e).over(a);
      case Op::log1p: return da.over(1.0 + a);
      case Op::sqrt: return da.times(0.5).over(result);
      case Op::hypot: return sum(da.times(a / result), db.times(b / result)).only_if(result != 0.0);
      case Op::sinh: return da.times(make(Op::cosh, {a}));
      case Op::cosh: return da.times(make(Op::sinh, {a}));
      case Op::tanh: return da.times(1.0 - result * result);
      case Op::sin: return da.times(make(Op::cos, {a}));
      case Op::cos: return da.times(-1.0).times(make(Op::sin, {a}));
      case Op::erf: return da.times(2 * std::numbers::inv_sqrtpi).times(make(Op::exp, {-(a * a)}));
      case Op::erfc:
        return da.times(-2 * std::numbers::inv_sqrtpi).times(make(Op::exp, {-(a * a)}));
      case Op::convert:
      case Op::round_bf16:
      case Op::round_fp16: return da;
      case Op::select: return selection(a, (*this)(node.operands[1]), db);
      case Op::floor_divide:
      case Op::floor:
      case Op::ceil: return Slope::zero();
      default: fail<InternalError>("operation {} has no derivative", static_cast<int>(node.op));
    }
  }

  ExprMap<Slope> slopes_;
};

std::optional<Expr> derivative_of(const Expr& function, const Expr& by) {
  const Slope slope = Differentiator(function, by)(function);
  return slope.is_zero() ? std::nullopt : std::optional(convert(slope.value(), ValueType::real));
}

void check_derived_size(std::span<const Expr> derivatives) {
  if (topological_order(derivatives).size() <= kMaxDerivedNodes) return;
  fail("the score function's derivatives have more than {} distinct terms; simplify it",
       kMaxDerivedNodes);
}

[[noreturn]] void refuse_flat(const std::string& name) {
  fail(
      "no gradient for '{}': the score function reads it only through comparisons, conversions to "
      "integers, floor, ceil, // or indices, which would make the gradient zero everywhere; it "
      "must reach the result through arithmetic",
      name);
}

}  // namespace

Derivative differentiate(const Analysis& analysis) {
  const Expr function = analysis.variant.score();
  const std::optional<Expr> by_score = derivative_of(function, variable(Variable::score));
  if (!by_score && depends_on(function, Variable::score)) refuse_flat("score");
  Derivative derivative{by_score.value_or(0.0), {}};
  std::vector<Expr> roots{derivative.by_score};
  check_derived_size(roots);

  const std::vector<Expr> nodes = topological_order({&function, 1});
  std::size_t loads = 0;
  for (const int input : analysis.gradient_inputs) {
    const std::string& name = analysis.inputs[input].name();
    const std::size_t before = derivative.by_loads.size();
    for (const Expr& expr : nodes) {
      if (node_of(expr).op != Op::load || node_of(expr).name != name) continue;
      if (++loads > kMaxDifferentiatedLoads) {
        fail("no gradient for '{}': inputs that get one are read in more than {} places", name,
             kMaxDifferentiatedLoads);
      }
      if (const std::optional<Expr> factor = derivative_of(function, expr)) {
        derivative.by_loads.push_back({input, expr, *factor});
        roots.push_back(*factor);
        check_derived_size(roots);
      }
    }
    if (derivative.by_loads.size() == before) refuse_flat(name);
  }
  return derivative;
}

}  // namespace flashjit::detail
