#include "generator/analysis/verdict.hpp"

#include <algorithm>
#include <optional>
#include <utility>
#include <vector>

#include "generator/analysis/algebra.hpp"
#include "generator/analysis/intervals.hpp"

namespace flashjit::detail {
namespace {

constexpr UseSet kUsesSequence = use_of(Variable::batch) | use_of(Variable::q_len) |
                                 use_of(Variable::kv_len) | use_of(Variable::q_start) |
                                 use_of(Variable::kv_start);

/// A pair of leaves that differ only in their operation. Real ones are NaN where nothing is known.
Interval leaf_pair(Node node, Op lower, Op upper) {
  node.op = lower;
  Interval result = point_interval(intern(node));
  node.op = upper;
  result.max = intern(std::move(node));
  return result;
}

/// Turns an expression over q and kv into its interval on the box q_first to kv_last.
class BoxBounds {
 public:
  /// Bounds `tiles.residual` and its parts. Nothing in `hidden` is read. Adds summaries to `tiles`
  /// until it has `max_summaries`.
  BoxBounds(TileAnalysis& tiles, UseSet hidden, std::size_t max_summaries)
      : summaries_(tiles.summaries),
        hidden_(hidden),
        max_summaries_(max_summaries),
        ranges_(tiles),
        axes_({&tiles.residual, 1}) {}

  Interval operator()(const Expr& expr) {
    if (const auto found = known_.find(expr); found != known_.end()) return found->second;
    return known_.emplace(expr, derive(expr)).first->second;
  }

 private:
  Interval derive(const Expr& expr) {
    const Node& node = node_of(expr);
    if (is_uniform(expr) && !depends_on(expr, hidden_)) return point_interval(expr);
    if (same(expr, variable(Variable::q))) {
      return {variable(Variable::q_first), variable(Variable::q_last)};
    }
    if (same(expr, variable(Variable::kv))) {
      return {variable(Variable::kv_first), variable(Variable::kv_last)};
    }
    const bool inputs_hidden = (hidden_ & kUsesInput) != 0;
    if (node.operands.empty() || (node.op == Op::load && inputs_hidden)) {
      return static_interval(ranges_, expr);
    }
    if (!inputs_hidden && deserves_summary(expr)) {
      if (std::optional<Interval> bounds = summary(expr)) return *std::move(bounds);
    }
    std::vector<Interval> operands;
    operands.reserve(node.operands.size());
    for (const Expr& operand : node.operands) operands.push_back((*this)(operand));
    return node.op == Op::load ? scan(node, operands) : operation_interval(ranges_, expr, operands);
  }

  /// Whether an index is a position plus or minus something fixed.
  bool follows(const Expr& index, Variable position) {
    if (same(index, variable(position))) return true;
    const Node& node = node_of(index);
    if (node.op != Op::add && node.op != Op::subtract) return false;
    const bool first_varies = !is_uniform(node.operands[0]);
    return first_varies == is_uniform(node.operands[1]) &&
           follows(node.operands[first_varies ? 0 : 1], position);
  }

  /// The box's ends decide `kv < prefix[batch]` as well as a pass over the keys would.
  bool is_threshold(const Expr& expr) {
    const Node& node = node_of(expr);
    if (node.op != Op::less && node.op != Op::less_equal) return is_shifted(expr);
    return std::ranges::all_of(
        node.operands, [&](const Expr& side) { return is_uniform(side) || is_shifted(side); });
  }

  bool is_shifted(const Expr& x) { return follows(x, Variable::q) || follows(x, Variable::kv); }

  /// Of arithmetic along one axis: whether its interval is as good as a pass over that axis. The
  /// sides of a conjunction are asked in their turn.
  static bool has_sharp_interval(const Expr& expr) {
    const Node& node = node_of(expr);
    const bool is_logic =
        node.type == ValueType::boolean && (node.op == Op::bit_and || node.op == Op::bit_or);
    if (node.operands.empty() || is_logic) return true;
    if (std::ranges::count(node.operands, false, is_uniform) != 1) return false;
    const Expr& varying = *std::ranges::find(node.operands, false, is_uniform);
    switch (node.op) {
      case Op::modulo:
      case Op::bit_and:
      case Op::bit_or:
      case Op::bit_xor:
      case Op::sin:
      case Op::cos: return false;
      default: return has_sharp_interval(varying);
    }
  }

  bool deserves_summary(const Expr& expr) {
    if (!depends_on(expr, kUsesInput)) return !along_both(axes_(expr)) && !has_sharp_interval(expr);
    if (is_threshold(expr)) return false;
    if (!along_both(axes_(expr))) return true;
    const auto has_axis = [&](Variable position) {
      return std::ranges::any_of(node_of(expr).operands,
                                 [&](const Expr& index) { return follows(index, position); });
    };
    return node_of(expr).op == Op::load && has_axis(Variable::q) && has_axis(Variable::kv);
  }

  std::optional<Interval> summary(const Expr& expr) {
    const auto found = std::ranges::find_if(
        summaries_, [&](const Summary& other) { return same(other.value, expr); });
    Node node;
    node.integer = found - summaries_.begin();
    node.type = std::max(expr.type(), ValueType::integer);
    if (found == summaries_.end()) {
      if (summaries_.size() >= max_summaries_) return std::nullopt;
      summaries_.push_back({.value = expr,
                            .axis = axes_(expr),
                            .per_batch = depends_on(expr, kUsesSequence),
                            .per_head = depends_on(expr, Variable::head)});
    }
    const Interval bounds = leaf_pair(std::move(node), Op::summary_min, Op::summary_max);
    return Interval{convert(bounds.min, expr.type()), convert(bounds.max, expr.type()),
                    bounds.unknown};
  }

  static Interval scan(Node load, const std::vector<Interval>& indices) {
    load.operands.clear();
    for (const Interval& index : indices) {
      load.operands.push_back(index.min);
      load.operands.push_back(index.max);
    }
    return leaf_pair(std::move(load), Op::scan_min, Op::scan_max);
  }

  std::vector<Summary>& summaries_;
  UseSet hidden_;
  std::size_t max_summaries_;
  Ranges ranges_;
  Axes axes_;
  ExprMap<Interval> known_;
};

void bound_residual(TileAnalysis& tiles, std::size_t max_summaries) {
  const Interval visible = BoxBounds(tiles, 0, max_summaries)(tiles.residual);
  tiles.all_visible = visible.min;
  tiles.maybe_visible = visible.max;
}

std::vector<Summary> summaries_in_use(const TileAnalysis& tiles) {
  std::vector<bool> used(tiles.summaries.size());
  for (const Expr& expr : topological_order(std::array{tiles.maybe_visible, tiles.all_visible})) {
    const Node& node = node_of(expr);
    if (node.op == Op::summary_min || node.op == Op::summary_max) used[node.integer] = true;
  }
  std::vector<Summary> summaries;
  for (std::size_t i = 0; i < used.size(); ++i) {
    if (used[i]) summaries.push_back(tiles.summaries[i]);
  }
  return summaries;
}

}  // namespace

TileAnalysis analyse_tiles_without_summaries(const Analysis& analysis) {
  TileAnalysis tiles = analysis.tiles;
  tiles.summaries.clear();
  bound_residual(tiles, 0);
  return tiles;
}

void derive_verdicts(TileAnalysis& tiles) {
  bound_residual(tiles, kMaxSummaries);
  // A rule that gives up drops its operands' bounds, and nobody should pay to compute those.
  std::vector<Summary> used = summaries_in_use(tiles);
  if (used.size() == tiles.summaries.size()) return;
  tiles.summaries = std::move(used);
  bound_residual(tiles, 0);
}

std::array<Expr, 2> conservative_verdicts(const Expr& mask, bool scalars_known) {
  const UseSet hidden = kUsesInput | use_of(Variable::batch) | use_of(Variable::head) |
                        (scalars_known ? 0 : kUsesScalar);
  TileAnalysis whole;
  whole.residual = mask;
  const Interval visible = BoxBounds(whole, hidden, 0)(mask);
  return {visible.max, visible.min};
}

}  // namespace flashjit::detail
