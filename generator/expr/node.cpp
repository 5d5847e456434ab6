#include "generator/expr/node.hpp"

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <limits>
#include <mutex>

#include "support/fork.hpp"

namespace flashjit::detail {
namespace {

/// Every node in existence is one of these.
struct Interned : Node {
  explicit Interned(Node node) : Node(std::move(node)) {}

  std::size_t hash = 0;
  std::size_t depth = 1;
  UseSet uses = 0;
  Interned* next_to_delete = nullptr;
};

const Interned& interned(const Expr& expr) { return static_cast<const Interned&>(node_of(expr)); }

/// Reals compare by their bits here, which tells 0 from -0 and lets a NaN equal itself.
std::pair<int, std::int64_t> bits_of(const std::optional<Number>& number) {
  if (!number) return {0, 0};
  if (const auto* integer = std::get_if<std::int64_t>(&*number)) return {1, *integer};
  return {2, std::bit_cast<std::int64_t>(std::get<double>(*number))};
}

bool equal(const Node& a, const Node& b) {
  return a.op == b.op && a.type == b.type && a.integer == b.integer &&
         std::bit_cast<std::uint64_t>(a.real) == std::bit_cast<std::uint64_t>(b.real) &&
         a.variable == b.variable && a.storage == b.storage && a.name == b.name &&
         bits_of(a.fallback) == bits_of(b.fallback) &&
         std::ranges::equal(a.operands, b.operands, same);
}

std::size_t hash_of(const Node& node) {
  std::size_t hash = std::hash<std::string>{}(node.name);
  const auto mix = [&hash](auto part) {
    hash = (std::rotl(hash, 23) ^ static_cast<std::size_t>(part)) * 0x9E3779B97F4A7C15ULL;
  };
  mix(node.op);
  mix(node.type);
  mix(node.variable);
  mix(node.integer);
  mix(std::bit_cast<std::uint64_t>(node.real));
  mix(bits_of(node.fallback).second);
  for (const Expr& operand : node.operands) mix(interned(operand).hash);
  return hash;
}

/// Holds the living nodes weakly. A node leaves it before it is deleted.
class NodeTable {
 public:
  /// Never destroyed, since static expressions may outlive any other static object.
  static NodeTable& instance() {
    return once([] { return NodeTable(); });
  }

  /// The living node that equals `candidate`; failing that, `candidate`.
  std::shared_ptr<const Interned> share(const std::shared_ptr<const Interned>& candidate) {
    const std::scoped_lock lock(mutex_);
    for (auto [it, end] = entries_.equal_range(candidate->hash); it != end; ++it) {
      if (!equal(*it->second.node, *candidate)) continue;
      if (auto living = it->second.owner.lock()) return living;
    }
    entries_.emplace(candidate->hash, Entry{candidate.get(), candidate});
    return candidate;
  }

  void forget(const Interned* node) {
    const std::scoped_lock lock(mutex_);
    for (auto [it, end] = entries_.equal_range(node->hash); it != end; ++it) {
      if (it->second.node != node) continue;
      entries_.erase(it);
      return;
    }
  }

 private:
  struct Entry {
    const Interned* node;
    std::weak_ptr<const Interned> owner;
  };

  Mutex mutex_;
  std::unordered_multimap<std::size_t, Entry> entries_;
};

/// Deleting a node releases its operands. They queue up, so that a deep graph needs no stack.
void release(Interned* node) {
  thread_local Interned* queue = nullptr;
  thread_local bool draining = false;
  NodeTable::instance().forget(node);
  node->next_to_delete = std::exchange(queue, node);
  if (std::exchange(draining, true)) return;
  while (queue != nullptr) delete std::exchange(queue, queue->next_to_delete);
  draining = false;
}

}  // namespace

Expr intern(Node node) {
  if (std::isnan(node.real)) node.real = std::numeric_limits<double>::quiet_NaN();
  const std::shared_ptr<Interned> candidate(new Interned(std::move(node)), release);
  candidate->hash = hash_of(*candidate);
  if (candidate->op == Op::variable) candidate->uses = use_of(candidate->variable);
  if (candidate->op == Op::scalar) candidate->uses = kUsesScalar;
  if (candidate->op == Op::load) candidate->uses = kUsesInput;
  for (const Expr& operand : candidate->operands) {
    candidate->uses |= interned(operand).uses;
    candidate->depth = std::max(candidate->depth, interned(operand).depth + 1);
  }
  return Internals::make<Expr>(NodeTable::instance().share(candidate));
}

Expr variable(Variable which) {
  Node node;
  node.op = Op::variable;
  node.type = which == Variable::score ? ValueType::real : ValueType::integer;
  node.variable = which;
  return intern(std::move(node));
}

Expr real64_constant(double value) {
  Node node;
  node.type = ValueType::real64;
  node.real = value;
  return intern(std::move(node));
}

std::vector<Expr> topological_order(std::span<const Expr> roots) {
  struct Visit {
    const Expr* expr;
    std::size_t next_operand;
  };
  std::vector<Expr> order;
  std::vector<Visit> path;
  std::unordered_set<const Node*> seen;
  const auto enter = [&](const Expr& expr) {
    if (seen.insert(&node_of(expr)).second) path.push_back({&expr, 0});
  };
  for (const Expr& root : roots) {
    enter(root);
    while (!path.empty()) {
      Visit& visit = path.back();
      const std::vector<Expr>& operands = node_of(*visit.expr).operands;
      if (visit.next_operand < operands.size()) {
        enter(operands[visit.next_operand++]);
      } else {
        order.push_back(*visit.expr);
        path.pop_back();
      }
    }
  }
  return order;
}

bool depends_on(const Expr& expr, UseSet set) { return (interned(expr).uses & set) != 0; }

std::size_t depth_of(const Expr& expr) { return interned(expr).depth; }

std::string_view variable_name(Variable variable) {
  constexpr std::array<std::string_view, 13> kNames{
      "score",   "batch",    "head",    "q",      "kv",       "q_len",  "kv_len",
      "q_start", "kv_start", "q_first", "q_last", "kv_first", "kv_last"};
  return kNames.at(static_cast<std::size_t>(variable));
}

std::string_view type_phrase(ValueType type) {
  constexpr std::array<std::string_view, 4> kPhrases{"a truth value", "an integer", "a float",
                                                     "a double"};
  return kPhrases.at(static_cast<std::size_t>(type));
}

}  // namespace flashjit::detail
