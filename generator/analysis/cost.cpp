#include "generator/analysis/cost.hpp"

#include <algorithm>
#include <ranges>

#include "generator/analysis/axis.hpp"
#include "generator/expr/operations.hpp"

namespace flashjit::detail {
namespace {

int node_cost(const Node& node) {
  if (node.type == ValueType::real64 && is_transcendental(node.op)) return 100;
  switch (node.op) {
    case Op::constant:
    case Op::variable:
    case Op::scalar: return 0;
    case Op::load: return 4 * static_cast<int>(node.operands.size());
    case Op::floor_divide:
    case Op::modulo:
      return node.type == ValueType::integer && node_of(node.operands[1]).op == Op::constant ? 6
                                                                                             : 40;
    case Op::divide: return depends_on(node.operands[0], Variable::score) ? 2 : 30;
    case Op::expm1:
    case Op::log10:
    case Op::log1p:
    case Op::hypot:
    case Op::sinh:
    case Op::cosh: return 25;
    case Op::erfc:
    case Op::erf:
    case Op::pow: return 40;
    case Op::sin:
    case Op::cos: return 100;
    case Op::log:
    case Op::log2: return depends_on(node.operands[0], Variable::score) ? 2 : 60;
    default: return 1;
  }
}

}  // namespace

std::vector<Expr> computed_terms(const Expr& expr, std::span<const Expr> known) {
  const std::vector<Expr> order = topological_order({&expr, 1});
  ExprSet needed{expr};
  std::vector<Expr> terms;
  for (const Expr& term : std::views::reverse(order)) {
    if (!needed.contains(term) ||
        std::ranges::any_of(known, [&](const Expr& x) { return same(x, term); }))
      continue;
    terms.push_back(term);
    for (const Expr& operand : node_of(term).operands) needed.insert(operand);
  }
  return terms;
}

int cost_of(const Expr& expr, std::span<const Expr> known) {
  int cost = 0;
  for (const Expr& term : computed_terms(expr, known)) {
    if (!is_uniform(term)) cost += node_cost(node_of(term));
  }
  return cost;
}

}  // namespace flashjit::detail
