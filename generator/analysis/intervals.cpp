#include "generator/analysis/intervals.hpp"

#include <array>
#include <cmath>
#include <limits>
#include <optional>
#include <vector>

#include "generator/analysis/algebra.hpp"

namespace flashjit::detail {
namespace {

/// How a result moves as one operand grows. `either` is still monotonic, in a direction not known.
enum class Trend : std::uint8_t { rising, falling, either };

Trend opposite(Trend trend) {
  if (trend == Trend::either) return trend;
  return trend == Trend::rising ? Trend::falling : Trend::rising;
}

/// The ends of `x` at which the result may be least, or greatest.
std::vector<Expr> ends(const Interval& x, Trend trend, bool for_greatest) {
  if (trend == Trend::either && !x.is_point()) return {x.min, x.max};
  return {(trend == Trend::rising) == for_greatest ? x.max : x.min};
}

Expr is_finite(const Expr& real) {
  if (is_converted_integer(real)) return true;
  return make(Op::abs, {real}) < std::numeric_limits<double>::infinity();
}

Expr is_bounded(const Interval& x) { return both(is_finite(x.min), is_finite(x.max)); }

Interval converted(const Interval& x, ValueType type) {
  return {convert(x.min, type), convert(x.max, type), x.unknown};
}

Interval negated_truth(const Interval& x) { return {negation(x.max), negation(x.min)}; }

/// The rule for one node. Each is written for operands that are known; `apply` adds the rest.
class Rule {
 public:
  Rule(Ranges& ranges, const Expr& expr) : ranges_(ranges), expr_(expr), op_(node_of(expr).op) {}

  Interval apply(std::span<const Interval> operands) {
    if (op_ == Op::select) return selection(operands[0], operands[1], operands[2]);
    const Interval& a = operands.front();
    const Interval& b = operands.back();
    const Expr unknown = either(a.unknown, b.unknown);
    if (is_true(unknown)) return anything();
    if (!is_real(expr_.type())) return unless(unknown, exact_operation(a, b));
    Interval result = converted(op_ == Op::convert ? a : real_operation(a, b), expr_.type());
    result.unknown = either(unknown, result.unknown);
    return result;
  }

 private:
  Interval anything() { return static_interval(ranges_, expr_); }

  /// For integers and truth values: gives up where `doubt` holds.
  Interval unless(const Expr& doubt, const Interval& x) {
    const Interval fallback = anything();
    return {choose(doubt, fallback.min, x.min), choose(doubt, fallback.max, x.max)};
  }

  Range range(const Interval& x) { return hull(ranges_(x.min), ranges_(x.max)); }

  Expr below(const Expr& a, const Expr& b) { return ordered(ranges_, Op::less, a, b); }
  Expr at_most(const Expr& a, const Expr& b) { return ordered(ranges_, Op::less_equal, a, b); }

  /// The trend of a product whose other factor is `x`.
  Trend sign(const Interval& x) {
    if (x.is_point() && node_of(x.min).op == Op::constant && is_real(x.min.type())) {
      return node_of(x.min).real < 0 ? Trend::falling : Trend::rising;
    }
    if (range(x).min >= 0) return Trend::rising;
    return range(x).max <= 0 ? Trend::falling : Trend::either;
  }

  Expr extreme(const Interval& a, Trend by_a, const Interval& b, Trend by_b, bool for_greatest) {
    std::vector<Expr> corners;
    for (const Expr& x : ends(a, by_a, for_greatest)) {
      for (const Expr& y : ends(b, by_b, for_greatest)) corners.push_back(make(op_, {x, y}));
    }
    Expr result = corners.front();
    for (const Expr& corner : corners) {
      result = for_greatest ? greatest(ranges_, result, corner) : least(ranges_, result, corner);
    }
    return result;
  }

  Interval corners(const Interval& a, Trend by_a, const Interval& b, Trend by_b) {
    return {extreme(a, by_a, b, by_b, false), extreme(a, by_a, b, by_b, true)};
  }

  Interval magnitude(const Interval& x) {
    const Expr zero = convert(0, x.min.type());
    return {greatest(ranges_, greatest(ranges_, x.min, -x.max), zero),
            greatest(ranges_, greatest(ranges_, -x.min, x.max), zero)};
  }

  /// What integers that do not overflow and finite reals have in common. Rounding keeps order.
  std::optional<Interval> arithmetic(const Interval& a, const Interval& b) {
    switch (op_) {
      case Op::add:
      case Op::min:
      case Op::max: return corners(a, Trend::rising, b, Trend::rising);
      case Op::subtract: return corners(a, Trend::rising, b, Trend::falling);
      case Op::multiply: {
        if (!same(node_of(expr_).operands[0], node_of(expr_).operands[1])) {
          return corners(a, sign(b), b, sign(a));
        }
        const Interval size = magnitude(a);
        return corners(size, Trend::rising, size, Trend::rising);
      }
      case Op::divide:
      case Op::floor_divide: return corners(a, sign(b), b, opposite(sign(a)));
      case Op::shift_left: return corners(a, Trend::rising, b, sign(a));
      case Op::shift_right: return corners(a, Trend::rising, b, opposite(sign(a)));
      case Op::negate:
      case Op::bit_not: return Interval{make(op_, {a.max}), make(op_, {a.min})};
      case Op::abs: return magnitude(a);
      default: return std::nullopt;
    }
  }

  Interval selection(const Interval& condition, const Interval& a, const Interval& b) {
    const auto pick = [&](const Expr& then, const Expr& otherwise, const Expr& mixed) {
      if (condition.is_point()) return choose(condition.min, then, otherwise);
      return choose(condition.min, then, choose(condition.max, mixed, otherwise));
    };
    return {pick(a.min, b.min, least(ranges_, a.min, b.min)),
            pick(a.max, b.max, greatest(ranges_, a.max, b.max)),
            pick(a.unknown, b.unknown, either(a.unknown, b.unknown))};
  }

  Interval comparison(Op op, const Interval& a, const Interval& b) {
    if (op == Op::not_equal) return negated_truth(comparison(Op::equal, a, b));
    if (op == Op::equal) {
      return {both(at_most(a.max, b.min), at_most(b.max, a.min)),
              both(at_most(a.min, b.max), at_most(b.min, a.max))};
    }
    return {ordered(ranges_, op, a.max, b.min), ordered(ranges_, op, a.min, b.max)};
  }

  /// An operation whose result is an integer or a truth value.
  Interval exact_operation(const Interval& a, const Interval& b) {
    if (expr_.type() == ValueType::integer) {
      return op_ == Op::convert ? converted(a, ValueType::integer) : integer_operation(a, b);
    }
    const std::vector<Expr>& operands = node_of(expr_).operands;
    // The test for NaN, which a known interval does not hold.
    if (op_ == Op::not_equal && same(operands[0], operands[1])) return {false, false};
    switch (op_) {
      case Op::less:
      case Op::less_equal:
      case Op::equal:
      case Op::not_equal: return comparison(op_, a, b);
      case Op::bit_and: return {both(a.min, b.min), both(a.max, b.max)};
      case Op::bit_or: return {either(a.min, b.min), either(a.max, b.max)};
      case Op::bit_xor:
        return {either(both(a.min, negation(b.max)), both(b.min, negation(a.max))),
                either(both(a.max, negation(b.min)), both(b.max, negation(a.min)))};
      case Op::bit_not: return negated_truth(a);
      default: return anything();
    }
  }

  Expr exceeds(const Interval& x, std::int64_t limit) {
    return either(below(x.min, -limit), below(limit, x.max));
  }

  /// False only if the operation overflows nowhere on the box.
  Expr may_overflow(const Interval& a, const Interval& b) {
    const std::array operands{range(a), range(b)};
    if (!result_range(op_, operands).wraps) return false;
    constexpr std::int64_t kFactorLimit = std::int64_t{1} << 31;
    constexpr std::int64_t kTermLimit = std::int64_t{1} << 61;
    if (op_ == Op::shift_left) return either(exceeds(a, kFactorLimit), below(31, b.max));
    const std::int64_t limit = op_ == Op::multiply ? kFactorLimit : kTermLimit;
    return either(exceeds(a, limit), exceeds(b, limit));
  }

  Interval remainder(const Interval& a, const Interval& b) {
    const Expr lowest = least(ranges_, b.min, -1) + 1;
    const Expr highest = greatest(ranges_, b.max, 1) - 1;
    if (!b.is_point()) return {lowest, highest};
    const Expr one_period =
        make(Op::floor_divide, {a.min, b.min}) == make(Op::floor_divide, {a.max, b.min});
    return {choose(one_period, a.min % b.min, lowest), choose(one_period, a.max % b.min, highest)};
  }

  Interval bitwise(const Interval& a, const Interval& b) {
    for (const auto& [value, bits] : {std::pair{a, b}, std::pair{b, a}}) {
      const Range mask = range(bits);
      if (op_ == Op::bit_and && mask.min == mask.max && mask.within(0, std::int64_t{1} << 62) &&
          (mask.min & (mask.min + 1)) == 0) {
        return remainder(value, point_interval(mask.min + 1));
      }
    }
    // Operands such as `q // 128` or a document's number often have one value on a whole tile.
    const Expr value = make(op_, {a.min, b.min});
    return unless(either(below(a.min, a.max), below(b.min, b.max)), {value, value});
  }

  Interval integer_operation(const Interval& a, const Interval& b) {
    if (op_ == Op::modulo) return remainder(a, b);
    if (op_ == Op::bit_and || op_ == Op::bit_or || op_ == Op::bit_xor) return bitwise(a, b);
    Expr doubt = may_overflow(a, b);
    if (op_ == Op::floor_divide && !b.is_point()) doubt = either(doubt, holds_zero(b));
    return unless(doubt, arithmetic(a, b).value_or(anything()));
  }

  Expr holds_zero(const Interval& x) {
    const Expr zero = convert(0, x.min.type());
    return both(at_most(x.min, zero), at_most(zero, x.max));
  }

  /// Library functions are accurate to a few units in the last place, but not quite monotonic.
  static Interval widened(const Interval& x, const Expr& outside_domain) {
    const auto slack = [](const Expr& end) { return make(Op::abs, {end}) * 0x1p-18 + 0x1p-120; };
    return {x.min - slack(x.min), x.max + slack(x.max),
            either(outside_domain, negation(is_bounded(x)))};
  }

  Interval power(const Interval& base, const Interval& exponent) {
    const Node& constant = node_of(exponent.min);
    if (!exponent.is_point() || constant.op != Op::constant || !(constant.real > 0)) {
      return anything();
    }
    const bool even = std::fmod(constant.real, 2.0) == 0;
    const Interval x = even ? magnitude(base) : base;
    return widened(corners(x, Trend::rising, exponent, Trend::rising), x.min < 0.0);
  }

  Interval real_operation(const Interval& a, const Interval& b) {
    const auto image = [&] { return Interval{make(op_, {a.min}), make(op_, {a.max})}; };
    switch (op_) {
      case Op::floor:
      case Op::ceil:
      case Op::round_bf16:
      case Op::round_fp16: return image();
      case Op::exp:
      case Op::exp2:
      case Op::expm1:
      case Op::sinh:
      case Op::tanh:
      case Op::erf: return widened(image(), false);
      case Op::erfc: return widened({image().max, image().min}, false);
      case Op::cosh:
        return widened({make(op_, {magnitude(a).min}), make(op_, {magnitude(a).max})}, false);
      case Op::hypot:
        return widened(corners(magnitude(a), Trend::rising, magnitude(b), Trend::rising), false);
      case Op::log1p: return widened(image(), a.min < -1.0);
      case Op::log:
      case Op::log2:
      case Op::log10:
      case Op::sqrt: return widened(image(), a.min < 0.0);
      case Op::sin:
      case Op::cos: return widened({-1.0, 1.0}, negation(is_bounded(a)));
      case Op::pow: return power(a, b);
      case Op::floor_divide:
      case Op::modulo: return anything();
      default: break;
    }
    Interval result = arithmetic(a, b).value_or(anything());
    if (op_ == Op::add || op_ == Op::subtract || op_ == Op::multiply || op_ == Op::divide) {
      // These make NaN only from an infinity, or by dividing by zero.
      result.unknown = negation(both(is_bounded(a), is_bounded(b)));
    }
    if (op_ == Op::divide) result.unknown = either(result.unknown, holds_zero(b));
    return result;
  }

  Ranges& ranges_;
  const Expr& expr_;
  Op op_;
};

}  // namespace

Interval point_interval(const Expr& value) {
  return {value, value, is_real(value.type()) ? is_nan(value) : Expr(false)};
}

Interval static_interval(Ranges& ranges, const Expr& expr) {
  if (is_real(expr.type())) return converted({-1.0, 1.0, true}, expr.type());
  const Range range = ranges(expr);
  return converted({range.min, range.max}, expr.type());
}

Interval operation_interval(Ranges& ranges, const Expr& expr, std::span<const Interval> operands) {
  return Rule(ranges, expr).apply(operands);
}

}  // namespace flashjit::detail
