#include "generator/analysis/axis.hpp"

#include <algorithm>
#include <cstdlib>
#include <optional>
#include <vector>

#include "generator/analysis/algebra.hpp"

namespace flashjit::detail {
namespace {

/// What a value gains, modulo 2^64, when q and kv both grow by 1. Absent unless that is a constant.
using Drift = std::optional<std::int64_t>;

// Within these, a drift over any distance is too small to wrap round, so the gain is a true one.
constexpr std::int64_t kMaxDrift = 1 << 20;
constexpr std::int64_t kMaxOrdered = std::int64_t{1} << 61;

Drift scaled(std::int64_t drift, const Expr& factor) {
  const std::optional<std::int64_t> number = integer_constant(factor);
  if (!number || *number < -kMaxDrift || *number > kMaxDrift) return std::nullopt;
  return drift * *number;
}

/// Only integers drift: floats would round differently along the way.
Drift drift_of(const Expr& expr, const ExprMap<std::int64_t>& known, Ranges& ranges) {
  const Node& node = node_of(expr);
  if (is_uniform(expr)) return 0;
  if (node.op == Op::variable) return node.variable == Variable::score ? Drift() : 1;
  std::vector<std::int64_t> drifts;
  for (const Expr& operand : node.operands) {
    if (!known.contains(operand)) return std::nullopt;
    drifts.push_back(known.at(operand));
  }
  if (std::ranges::count(drifts, 0) == std::ssize(drifts)) return 0;

  const std::int64_t a = drifts.front();
  const std::int64_t b = drifts.back();
  const bool keep_order = a == b && std::ranges::all_of(node.operands, [&](const Expr& operand) {
                            return ranges(operand).within(-kMaxOrdered, kMaxOrdered);
                          });
  switch (node.op) {
    case Op::add: return a + b;
    case Op::subtract: return a - b;
    case Op::negate: return -a;
    case Op::multiply: return a != 0 ? scaled(a, node.operands[1]) : scaled(b, node.operands[0]);
    case Op::min:
    case Op::max: return keep_order ? a : Drift();
    case Op::less:
    case Op::less_equal: return keep_order ? 0 : Drift();
    case Op::equal:
    case Op::not_equal: return a == b ? 0 : Drift();
    case Op::select: return drifts[1] == b ? b : Drift();
    default: return std::nullopt;
  }
}

}  // namespace

bool is_uniform(const Expr& expr) {
  return !depends_on(expr, use_of(Variable::score) | use_of(Variable::q) | use_of(Variable::kv));
}

Axes::Axes(std::span<const Expr> roots) {
  ExprMap<std::int64_t> drifts;
  Ranges ranges;
  for (const Expr& expr : topological_order(roots)) {
    const Drift drift = drift_of(expr, drifts, ranges);
    if (drift && std::abs(*drift) <= kMaxDrift) drifts.emplace(expr, *drift);
    if (drift == 0) constant_on_diagonals_.insert(&node_of(expr));
  }
}

Axis Axes::operator()(const Expr& part) const {
  if (depends_on(part, Variable::score)) return Axis::pair;
  const bool by_query = depends_on(part, Variable::q);
  if (!depends_on(part, Variable::kv)) return by_query ? Axis::query : Axis::none;
  if (!by_query) return Axis::key;
  return constant_on_diagonals_.contains(&node_of(part)) ? Axis::diagonal : Axis::pair;
}

}  // namespace flashjit::detail
