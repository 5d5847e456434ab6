#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <unordered_map>
#include <unordered_set>
#include <vector>

#include "flashjit/expr.hpp"
#include "support/internals.hpp"

namespace flashjit::detail {

/// The first nine are dsl::Symbol's. The others stand only in what the tile analysis derives:
/// the first and last position, both included, of the tile under test.
enum class Variable : std::uint8_t {
  score,
  batch,
  head,
  q,
  kv,
  q_len,
  kv_len,
  q_start,
  kv_start,
  q_first,
  q_last,
  kv_first,
  kv_last,
};

/// Conversions are explicit in the graph, so the operands of a node have the types that it needs.
enum class Op : std::uint8_t {
  // Leaves.
  constant,
  variable,
  scalar,
  load,  ///< input[operands...]
  // Integer or real; operands have the result's type.
  add,
  subtract,
  multiply,
  floor_divide,
  modulo,
  negate,
  abs,
  min,
  max,
  // Real only.
  divide,
  pow,
  exp,
  exp2,
  expm1,
  log,
  log2,
  log10,
  log1p,
  sqrt,
  hypot,
  sinh,
  cosh,
  tanh,
  sin,
  cos,
  erfc,
  erf,
  floor,
  ceil,
  round_bf16,
  round_fp16,
  // Comparisons of two operands of one type.
  less,
  less_equal,
  equal,
  not_equal,
  // Logical on truth values, bitwise on integers.
  bit_and,
  bit_or,
  bit_xor,
  bit_not,
  shift_left,
  shift_right,
  select,   ///< condition, then, otherwise; both arms are evaluated
  convert,  ///< to the node's type
  // Derived by the tile analysis only.
  summary_min,
  summary_max,  ///< leaves: the bounds of TileAnalysis::summaries[integer] on the tile
  scan_min,
  scan_max,  ///< the bounds of `input` on the box first[0], last[0], first[1], ...
};

struct Node {
  Op op = Op::constant;
  ValueType type = ValueType::boolean;
  std::vector<Expr> operands;
  std::int64_t integer = 0;             ///< a boolean or integer constant; a summary's number
  double real = 0;                      ///< a real constant, which its type holds exactly
  Variable variable = Variable::score;  ///< for Op::variable
  std::string name;                     ///< a scalar's or an input's
  DType storage = DType::fp32;          ///< an input's
  std::optional<Number> fallback;       ///< a scalar's
};

inline const Node& node_of(const Expr& expr) { return Internals::node(expr); }

/// Adds the conversions that `op` needs, folds constants, and refuses operands of the wrong type.
Expr make(Op op, std::vector<Expr> operands);
/// A node exactly as given. Equal nodes are shared, so addresses compare structure.
Expr intern(Node node);
Expr variable(Variable which);
Expr convert(const Expr& value, ValueType type);
/// As `convert`, except that an element of an fp64 input is not rounded on its way to fp64.
Expr promote(const Expr& value, ValueType type);
Expr real64_constant(double value);

/// A float of either width.
constexpr bool is_real(ValueType type) { return type >= ValueType::real; }

inline bool same(const Expr& a, const Expr& b) { return &node_of(a) == &node_of(b); }

/// Hashes and compares by `same`, since `==` would build an expression.
struct BySameNode {
  std::size_t operator()(const Expr& expr) const {
    return std::hash<const Node*>{}(&node_of(expr));
  }
  bool operator()(const Expr& a, const Expr& b) const { return same(a, b); }
};
template <class Value>
using ExprMap = std::unordered_map<Expr, Value, BySameNode, BySameNode>;
using ExprSet = std::unordered_set<Expr, BySameNode, BySameNode>;

/// Every node under `roots` once, operands first, in an order that only the graph decides.
std::vector<Expr> topological_order(std::span<const Expr> roots);

/// Things that an expression may read, as a set of bits.
using UseSet = std::uint32_t;
constexpr UseSet use_of(Variable variable) { return 1U << static_cast<unsigned>(variable); }
constexpr UseSet kUsesInput = 1U << 30U;
constexpr UseSet kUsesScalar = 1U << 31U;

/// On any of `set`. Takes constant time.
bool depends_on(const Expr& expr, UseSet set);
inline bool depends_on(const Expr& expr, Variable variable) {
  return depends_on(expr, use_of(variable));
}
/// The number of nodes on the longest path to a leaf. Takes constant time.
std::size_t depth_of(const Expr& expr);

std::string_view variable_name(Variable variable);
/// With its article, for messages: "an integer".
std::string_view type_phrase(ValueType type);

}  // namespace flashjit::detail
