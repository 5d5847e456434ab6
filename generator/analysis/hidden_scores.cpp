#include "generator/analysis/hidden_scores.hpp"

#include <limits>

#include "generator/analysis/algebra.hpp"
#include "generator/analysis/verdict.hpp"
#include "generator/expr/node.hpp"

namespace flashjit::detail {
namespace {

constexpr double kMinusInfinity = -std::numeric_limits<double>::infinity();
/// The sums and choices that are looked into. Shared parts could make them exponentially many.
constexpr int kMostDepth = 6;

/// A truth value that does not read the score. Where it is false, `value` is minus infinity.
Expr may_be_finite(const Expr& value, int depth) {
  const Node& node = node_of(value);
  if (!depends_on(value, Variable::score)) {
    if (node.op == Op::constant) return node.real != kMinusInfinity;
    // A value along one axis is mostly a gate, and not worth three launches.
    const bool is_bias = depends_on(value, kUsesInput) && Axes({&value, 1})(value) == Axis::pair;
    if (is_bias && node.op == Op::load && is_real(node.type)) return value != kMinusInfinity;
  }
  if (depth == kMostDepth || !is_real(node.type)) return true;
  const auto operand = [&](int i) { return may_be_finite(node.operands[i], depth + 1); };
  switch (node.op) {
    case Op::add: return operand(0) && operand(1);
    case Op::subtract:
    case Op::convert:
    case Op::round_bf16:
    case Op::round_fp16: return operand(0);
    case Op::select: {
      const Expr& condition = node.operands[0];
      if (depends_on(condition, Variable::score)) return true;
      const Expr first = operand(1);
      const Expr second = operand(2);
      if (is_true(first)) return is_true(second) ? second : condition || second;
      return is_true(second) ? !condition || first : (condition && first) || (!condition && second);
    }
    default: return true;
  }
}

}  // namespace

Analysis with_hidden_scores(Analysis analysis) {
  if (analysis.has_residual() || analysis.has_lists()) return analysis;
  TileAnalysis& tiles = analysis.tiles;
  tiles.residual = may_be_finite(analysis.variant.score(), 0);
  tiles.only_skips = analysis.has_residual();
  derive_verdicts(tiles);
  return analysis;
}

}  // namespace flashjit::detail
