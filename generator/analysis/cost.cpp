#include "generator/analysis/cost.hpp"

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

int cost_of(const Expr& expr) {
  int cost = 0;
  for (const Expr& term : topological_order({&expr, 1})) {
    if (!is_uniform(term)) cost += node_cost(node_of(term));
  }
  return cost;
}

}  // namespace flashjit::detail
