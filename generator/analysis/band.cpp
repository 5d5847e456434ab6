#include "generator/analysis/band.hpp"

#include <array>
#include <utility>

#include "generator/analysis/algebra.hpp"
#include "generator/analysis/limits.hpp"

namespace flashjit::detail {
namespace {

/// The pairs inside `limits` for which `residual` holds.
struct Region {
  Limits limits;
  Expr residual = true;
};

/// Copies expressions with their large position-free integers clamped, so that sums of them cannot
/// overflow. A copy equals its original whenever `unchanged()` holds.
class Narrowing {
 public:
  explicit Narrowing(Ranges& ranges) : ranges_(ranges) {}

  Expr copy(const Expr& expr) {
    if (const auto found = copies_.find(expr); found != copies_.end()) return found->second;
    return copies_.emplace(expr, rebuild(expr)).first->second;
  }
  [[nodiscard]] const Expr& unchanged() const { return unchanged_; }

 private:
  static constexpr std::int64_t kLimit = std::int64_t{1} << 40;

  Expr rebuild(const Expr& expr) {
    if (expr.type() != ValueType::integer) return expr;
    if (!is_uniform(expr)) {
      if (node_of(expr).op == Op::load) return expr;
      Node node = node_of(expr);
      for (Expr& operand : node.operands) operand = copy(operand);
      return intern(std::move(node));
    }
    Expr narrow = clamped(ranges_, expr, kLimit);
    if (!same(narrow, expr)) unchanged_ = both(unchanged_, narrow == expr);
    return narrow;
  }

  Ranges& ranges_;
  ExprMap<Expr> copies_;
  Expr unchanged_ = true;
};

class Splitter {
 public:
  /// The region where `condition` has the value `wanted`.
  Region region(const Expr& condition, bool wanted) {
    ExprMap<Region>& known = known_[wanted];
    if (const auto found = known.find(condition); found != known.end()) return found->second;
    return known.emplace(condition, derive(condition, wanted)).first->second;
  }

 private:
  static Expr literal(const Expr& condition, bool wanted) {
    return wanted ? condition : negation(condition);
  }

  Region derive(const Expr& condition, bool wanted) {
    const Expr whole = literal(condition, wanted);
    if (is_uniform(condition)) return {all_or_nothing(whole)};
    const Node& node = node_of(condition);
    const Expr& a = node.operands.front();
    const Expr& b = node.operands.back();
    switch (node.op) {
      case Op::bit_not: return region(a, !wanted);
      case Op::bit_and:
      case Op::bit_or: {
        const Region left = region(a, wanted);
        const Region right = region(b, wanted);
        if ((node.op == Op::bit_and) == wanted) {
          return {intersection(ranges_, left.limits, right.limits),
                  both(left.residual, right.residual)};
        }
        if (is_uniform(a)) return switched(literal(a, wanted), {}, right);
        if (is_uniform(b)) return switched(literal(b, wanted), {}, left);
        // Where one side's band holds the other's it is the enclosure, and needs no second test.
        const auto rest = [&](const Expr& side, const Region& own, const Region& other) {
          return choose(lies_within(ranges_, other.limits, own.limits), own.residual,
                        literal(side, wanted));
        };
        return {enclosure(ranges_, left.limits, right.limits),
                either(rest(a, left, right), rest(b, right, left))};
      }
      case Op::select: {
        const Region then = region(node.operands[1], wanted);
        const Region otherwise = region(b, wanted);
        if (is_uniform(a)) return switched(a, then, otherwise);
        return {enclosure(ranges_, then.limits, otherwise.limits), whole};
      }
      case Op::less:
      case Op::less_equal:
      case Op::equal:
      case Op::not_equal:
        if (a.type() == ValueType::integer) return comparison(node, wanted, whole);
        [[fallthrough]];
      default: return {{}, whole};
    }
  }

  static Region switched(const Expr& condition, const Region& then, const Region& otherwise) {
    return {choose(condition, then.limits, otherwise.limits),
            choose(condition, then.residual, otherwise.residual)};
  }

  Region comparison(const Node& node, bool wanted, const Expr& whole) {
    const Solution plain = solve(node.op, wanted, node.operands[0], node.operands[1]);
    if (plain.exact) return {plain.limits};
    // `kv <= q + shift[batch]` with a 64-bit shift is a band for every shift of sensible size.
    Narrowing narrowing(ranges_);
    const Expr a = narrowing.copy(node.operands[0]);
    const Expr b = narrowing.copy(node.operands[1]);
    const Solution narrow = solve(node.op, wanted, a, b);
    if (!narrow.exact) return {plain.limits, whole};
    return switched(narrowing.unchanged(), {narrow.limits}, {{}, whole});
  }

  Solution solve(Op op, bool wanted, const Expr& a, const Expr& b) {
    if (op == Op::less || op == Op::less_equal) {
      const int gap = op == Op::less ? 1 : 0;
      return wanted ? at_most(a, b, gap) : at_most(b, a, 1 - gap);
    }
    if ((op == Op::equal) != wanted) return {};
    const Node& left = node_of(a);
    const Node& right = node_of(b);
    if (left.op == Op::floor_divide && right.op == Op::floor_divide &&
        same(left.operands[1], right.operands[1]) && is_uniform(left.operands[1])) {
      return {same_chunk(left.operands[0], right.operands[0], left.operands[1]), false};
    }
    return near(a, b, 0);
  }

  /// a + gap <= b
  Solution at_most(const Expr& a, const Expr& b, const Expr& gap) {
    return solve_inequality(ranges_, {{a, 1}, {b, -1}, {gap, 1}});
  }

  /// |a - b| <= -gap
  Solution near(const Expr& a, const Expr& b, const Expr& gap) {
    const Solution below = at_most(a, b, gap);
    const Solution above = at_most(b, a, gap);
    return {intersection(ranges_, below.limits, above.limits), below.exact && above.exact};
  }

  /// Two members of a chunk are less than its size apart.
  Limits same_chunk(const Expr& a, const Expr& b, const Expr& size) {
    const Expr gap = 1 - greatest(ranges_, size, 1);
    return choose(ordered(ranges_, Op::less, 0, size), near(a, b, gap).limits, {});
  }

  Ranges ranges_;
  std::array<ExprMap<Region>, 2> known_;  // by the value wanted
};

}  // namespace

void split_mask(const Expr& mask, TileAnalysis& tiles) {
  const Region region = Splitter().region(mask, true);
  tiles.band = region.limits.band();
  tiles.residual = region.residual;
}

}  // namespace flashjit::detail
