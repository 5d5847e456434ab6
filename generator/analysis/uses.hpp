#pragma once

#include <unordered_map>
#include <utility>

#include "generator/expr/node.hpp"

namespace flashjit::detail {

/// What an expression reads, as a set of bits.
using UseSet = unsigned;

constexpr UseSet use_of(Variable variable) { return 1U << static_cast<unsigned>(variable); }

constexpr UseSet kUsesQ = use_of(Variable::q);
constexpr UseSet kUsesKv = use_of(Variable::kv);
constexpr UseSet kUsesPosition = kUsesQ | kUsesKv;
constexpr UseSet kUsesInput = 1U << 30U;
constexpr UseSet kUsesScalar = 1U << 31U;

/// Finds and remembers what nodes read, so that asking about every node takes linear time.
class Uses {
 public:
  UseSet operator()(const Expr& expr) {
    const Node& node = node_of(expr);
    if (const auto found = known_.find(&node); found != known_.end()) return found->second.second;
    UseSet uses = 0;
    if (node.op == Op::variable) uses = use_of(node.variable);
    if (node.op == Op::scalar) uses = kUsesScalar;
    if (node.op == Op::load) uses = kUsesInput;
    for (const Expr& operand : node.operands) uses |= (*this)(operand);
    known_.emplace(&node, std::pair{expr, uses});
    return uses;
  }

  bool any(const Expr& expr, UseSet set) { return ((*this)(expr)&set) != 0; }

 private:
  // Holding the expression keeps its address from being used again.
  std::unordered_map<const Node*, std::pair<Expr, UseSet>> known_;
};

}  // namespace flashjit::detail
