#include "generator/analysis/limits.hpp"

#include <algorithm>
#include <cstdlib>
#include <iterator>
#include <utility>

#include "generator/analysis/algebra.hpp"

namespace flashjit::detail {
namespace {

using Side = Limits::Side;

bool is_upper(Side side) { return side % 2 == 1; }

Expr value_of(const Limits& limits, Side side) {
  return limits.sides[side].value_or(is_upper(side) ? Band::kUnbounded : -Band::kUnbounded);
}

Expr tighter(Ranges& ranges, Side side, const Expr& a, const Expr& b) {
  return is_upper(side) ? least(ranges, a, b) : greatest(ranges, a, b);
}

Expr looser(Ranges& ranges, Side side, const Expr& a, const Expr& b) {
  return is_upper(side) ? greatest(ranges, a, b) : least(ranges, a, b);
}

/// Positions are never negative, so an upper limit on one of them limits the diagonal too.
std::optional<Expr> implied(const Limits& limits, Side side) {
  if (limits.sides[side]) return limits.sides[side];
  if (side == Limits::diagonal_max) return limits.sides[Limits::kv_max];
  const std::optional<Expr>& q_max = limits.sides[Limits::q_max];
  if (side == Limits::diagonal_min && q_max) return -*q_max;
  return std::nullopt;
}

/// Leaves the side open if the limit could never exclude a pair.
Limits one_side(Ranges& ranges, Side side, const Expr& limit) {
  const Range range = ranges(limit);
  const std::int64_t lowest = side == Limits::diagonal_min ? -kMaxPosition : 0;
  Limits limits;
  if (is_upper(side) ? range.min < kMaxPosition : range.max > lowest) {
    limits.sides[side] = clamped(ranges, limit, Band::kUnbounded);
  }
  return limits;
}

/// q * q_factor + kv * kv_factor + the sum of `rest`, which is free of q and kv.
struct LinearForm {
  std::int64_t q_factor = 0;
  std::int64_t kv_factor = 0;
  std::vector<Addend> rest;

  void add(const Addend& term) {
    if (same(term.value, variable(Variable::q))) {
      q_factor += term.factor;
    } else if (same(term.value, variable(Variable::kv))) {
      kv_factor += term.factor;
    } else if (const auto like = std::ranges::find_if(
                   rest, [&](const Addend& other) { return same(other.value, term.value); });
               like != rest.end()) {
      like->factor += term.factor;
    } else {
      rest.push_back(term);
    }
  }
};

/// Added terms come before subtracted ones and constants last, so that spellings agree.
Expr sum_of(const std::vector<Addend>& terms) {
  const auto added = [](const Addend& term) { return term.factor > 0; };
  std::vector<Addend> sorted;
  std::ranges::copy_if(terms, std::back_inserter(sorted), added);
  std::ranges::remove_copy_if(terms, std::back_inserter(sorted), added);
  std::optional<Expr> sum;
  std::int64_t constant = 0;
  for (const auto& [value, factor] : sorted) {
    if (const auto number = integer_constant(value)) {
      constant += *number * factor;
    } else if (factor != 0) {
      const Expr part = std::abs(factor) == 1 ? value : std::abs(factor) * value;
      if (sum) {
        sum = factor > 0 ? *sum + part : *sum - part;
      } else {
        sum = factor > 0 ? part : -part;
      }
    }
  }
  if (!sum) return constant;
  if (constant == 0) return *sum;
  return constant > 0 ? *sum + constant : *sum - -constant;
}

/// An expression that equals the sum while that lies within +-kMaxPosition, and else lies beyond
/// the same end. Nothing if the sum may overflow.
std::optional<Expr> saturated_sum(Ranges& ranges, std::vector<Addend> terms) {
  using Wide = __int128;
  const auto magnitude = [&](const Addend& term) {
    const Range range = ranges(term.value);
    return std::max(-Wide{range.min}, Wide{range.max}) * std::abs(term.factor);
  };
  if (terms.empty()) return Expr(0);
  Wide total = 0;
  for (const Addend& term : terms) total += magnitude(term);
  // Once one term outweighs all the others its exact size no longer matters. Clamping it keeps a
  // 64-bit length from overflowing, and a 32-bit one in 32 bits.
  Addend& largest = *std::ranges::max_element(terms, {}, magnitude);
  const Wide others = total - magnitude(largest);
  if (others >= Wide{1} << 60 || std::abs(largest.factor) > 1) {
    if (total >= Wide{1} << 62) return std::nullopt;
  } else if (total > Band::kUnbounded && (terms.size() > 1 || largest.factor < 0)) {
    const std::int64_t decisive = static_cast<std::int64_t>(others) + kMaxPosition + 1;
    largest.value = clamped(ranges, largest.value, decisive);
  }
  return sum_of(terms);
}

Solution solve_linear(Ranges& ranges, LinearForm form) {
  const bool on_diagonal = form.q_factor != 0 && form.kv_factor != 0;
  const std::int64_t slope = form.kv_factor != 0 ? form.kv_factor : form.q_factor;
  if (std::abs(slope) > 1 || (on_diagonal && form.q_factor != -form.kv_factor)) return {};
  // x + rest <= 0 is x <= -rest, and -x + rest <= 0 is x >= rest.
  if (slope > 0) {
    for (Addend& term : form.rest) term.factor = -term.factor;
  }
  const std::optional<Expr> limit = saturated_sum(ranges, std::move(form.rest));
  if (!limit) return {};
  if (slope == 0) return {all_or_nothing(ordered(ranges, Op::less_equal, *limit, 0)), true};
  Side side = form.kv_factor != 0 ? Limits::kv_min : Limits::q_min;
  if (on_diagonal) side = Limits::diagonal_min;
  return {one_side(ranges, static_cast<Side>(side + (slope > 0 ? 1 : 0)), *limit), true};
}

/// Expands terms until they are linear, with one case for each arm of a min, max, abs or where.
class Solver {
 public:
  explicit Solver(Ranges& ranges) : ranges_(ranges) {}

  Solution solve(std::vector<Addend> terms) {
    const auto compound = std::ranges::find_if(terms, [&](const Addend& term) {
      return node_of(term.value).op != Op::variable && !is_uniform(term.value);
    });
    if (compound == terms.end()) {
      LinearForm form;
      for (const Addend& term : terms) form.add(term);
      return solve_linear(ranges_, std::move(form));
    }
    if (++steps_ > kMaxSteps || ranges_(compound->value).wraps) return {};
    return expand(terms, compound - terms.begin());
  }

 private:
  // The cases multiply, and a shared node is expanded once for each use.
  static constexpr int kMaxSteps = 256;
  static constexpr std::int64_t kMaxFactor = 1 << 20;

  Solution expand(const std::vector<Addend>& terms, std::ptrdiff_t place) {
    const auto with = [&](std::initializer_list<Addend> parts) {
      std::vector<Addend> next = terms;
      next.insert(next.erase(next.begin() + place), parts);
      return solve(std::move(next));
    };
    const Node& node = node_of(terms[place].value);
    const std::int64_t factor = terms[place].factor;
    const Expr& a = node.operands.front();
    const Expr& b = node.operands.back();
    switch (node.op) {
      case Op::add: return with({{a, factor}, {b, factor}});
      case Op::subtract: return with({{a, factor}, {b, -factor}});
      case Op::negate: return with({{a, -factor}});
      case Op::multiply: {
        const bool first = integer_constant(a).has_value();
        const auto number = integer_constant(first ? a : b);
        if (!number || *number < -kMaxFactor || *number > kMaxFactor) return {};
        if (std::abs(*number * factor) > kMaxFactor) return {};
        return with({{first ? b : a, *number * factor}});
      }
      case Op::abs:
      case Op::min:
      case Op::max: {
        const Solution left = with({{a, factor}});
        const Solution right = with({{b, node.op == Op::abs ? -factor : factor}});
        if ((node.op == Op::min) == (factor > 0)) return {enclose(left, right), false};
        return {intersection(ranges_, left.limits, right.limits), left.exact && right.exact};
      }
      case Op::select: {
        const Solution then = with({{node.operands[1], factor}});
        const Solution otherwise = with({{b, factor}});
        if (!is_uniform(a)) return {enclose(then, otherwise), false};
        return {choose(a, then.limits, otherwise.limits), then.exact && otherwise.exact};
      }
      default: return {};
    }
  }

  Limits enclose(const Solution& a, const Solution& b) {
    return enclosure(ranges_, a.limits, b.limits);
  }

  Ranges& ranges_;
  int steps_ = 0;
};

}  // namespace

Band Limits::band() const {
  return {value_of(*this, q_min),  value_of(*this, q_max),        value_of(*this, kv_min),
          value_of(*this, kv_max), value_of(*this, diagonal_min), value_of(*this, diagonal_max)};
}

Limits all_or_nothing(const Expr& condition) {
  Limits limits;
  if (!is_true(condition)) limits.sides[Limits::kv_max] = choose(condition, Band::kUnbounded, -1);
  return limits;
}

Limits intersection(Ranges& ranges, const Limits& a, const Limits& b) {
  Limits result;
  for (const Side side : Limits::kSides) {
    const std::optional<Expr>& left = a.sides[side];
    const std::optional<Expr>& right = b.sides[side];
    result.sides[side] = left ? left : right;
    if (left && right) result.sides[side] = tighter(ranges, side, *left, *right);
  }
  return result;
}

Limits enclosure(Ranges& ranges, const Limits& a, const Limits& b) {
  Limits result;
  for (const Side side : Limits::kSides) {
    if (!a.sides[side] && !b.sides[side]) continue;
    const std::optional<Expr> left = implied(a, side);
    const std::optional<Expr> right = implied(b, side);
    if (left && right) result.sides[side] = looser(ranges, side, *left, *right);
  }
  return result;
}

Expr lies_within(Ranges& ranges, const Limits& inner, const Limits& outer) {
  Expr result = true;
  for (const Side side : Limits::kSides) {
    const std::optional<Expr>& tight = inner.sides[side];
    const std::optional<Expr>& loose = outer.sides[side];
    if (!loose) continue;
    if (!tight) return false;
    result = both(result, is_upper(side) ? ordered(ranges, Op::less_equal, *tight, *loose)
                                         : ordered(ranges, Op::less_equal, *loose, *tight));
  }
  return result;
}

Limits choose(const Expr& condition, const Limits& then, const Limits& otherwise) {
  Limits result;
  for (const Side side : Limits::kSides) {
    if (then.sides[side] || otherwise.sides[side]) {
      result.sides[side] = choose(condition, value_of(then, side), value_of(otherwise, side));
    }
  }
  return result;
}

Solution solve_inequality(Ranges& ranges, std::vector<Addend> terms) {
  return Solver(ranges).solve(std::move(terms));
}

}  // namespace flashjit::detail
