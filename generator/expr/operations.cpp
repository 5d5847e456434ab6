#include "generator/expr/operations.hpp"

#include <algorithm>
#include <array>
#include <cmath>

#include "generator/expr/value.hpp"
#include "support/fail.hpp"

namespace flashjit::detail {
namespace {

constexpr auto kOperations = std::to_array<Operation>({
    {Op::constant, "constant", 0, Typing::given},
    {Op::variable, "variable", 0, Typing::given},
    {Op::scalar, "scalar", 0, Typing::given},
    {Op::load, "load", 0, Typing::given},
    {Op::add, "+", 2, Typing::number},
    {Op::subtract, "-", 2, Typing::number},
    {Op::multiply, "*", 2, Typing::number},
    {Op::floor_divide, "//", 2, Typing::number},
    {Op::modulo, "%", 2, Typing::number},
    {Op::negate, "-", 1, Typing::number},
    {Op::abs, "abs", 1, Typing::number},
    {Op::min, "min", 2, Typing::number},
    {Op::max, "max", 2, Typing::number},
    {Op::divide, "/", 2, Typing::real},
    {Op::pow, "pow", 2, Typing::real},
    {Op::exp, "exp", 1, Typing::real},
    {Op::exp2, "exp2", 1, Typing::real},
    {Op::expm1, "expm1", 1, Typing::real},
    {Op::log, "log", 1, Typing::real},
    {Op::log2, "log2", 1, Typing::real},
    {Op::log10, "log10", 1, Typing::real},
    {Op::log1p, "log1p", 1, Typing::real},
    {Op::sqrt, "sqrt", 1, Typing::real},
    {Op::hypot, "hypot", 2, Typing::real},
    {Op::sinh, "sinh", 1, Typing::real},
    {Op::cosh, "cosh", 1, Typing::real},
    {Op::tanh, "tanh", 1, Typing::real},
    {Op::sin, "sin", 1, Typing::real},
    {Op::cos, "cos", 1, Typing::real},
    {Op::erfc, "erfc", 1, Typing::real},
    {Op::erf, "erf", 1, Typing::real},
    {Op::floor, "floor", 1, Typing::real},
    {Op::ceil, "ceil", 1, Typing::real},
    {Op::round_bf16, "round_bf16", 1, Typing::single},
    {Op::round_fp16, "round_fp16", 1, Typing::single},
    {Op::less, "<", 2, Typing::comparison},
    {Op::less_equal, "<=", 2, Typing::comparison},
    {Op::equal, "==", 2, Typing::comparison},
    {Op::not_equal, "!=", 2, Typing::comparison},
    {Op::bit_and, "&", 2, Typing::bitwise},
    {Op::bit_or, "|", 2, Typing::bitwise},
    {Op::bit_xor, "^", 2, Typing::bitwise},
    {Op::bit_not, "~", 1, Typing::bitwise},
    {Op::shift_left, "<<", 2, Typing::shift},
    {Op::shift_right, ">>", 2, Typing::shift},
    {Op::select, "where", 3, Typing::select},
    {Op::convert, "convert", 1, Typing::given},
    {Op::summary_min, "summary_min", 0, Typing::given},
    {Op::summary_max, "summary_max", 0, Typing::given},
    {Op::scan_min, "scan_min", 0, Typing::given},
    {Op::scan_max, "scan_max", 0, Typing::given},
});

static_assert(std::ranges::all_of(kOperations,
                                  [](const Operation& entry) {
                                    return &entry - kOperations.data() ==
                                           static_cast<int>(entry.op);
                                  }),
              "the table follows the order of Op");

bool is_constant(const Expr& expr) { return node_of(expr).op == Op::constant; }

/// Whether `expr` is the constant `value`; -0.0 is not 0.
bool is(const Expr& expr, int value) {
  const Node& node = node_of(expr);
  if (node.op != Op::constant) return false;
  if (!is_real(node.type)) return node.integer == value;
  return node.real == value && std::signbit(node.real) == (value < 0);
}

/// The type that `info` computes in. For a selection, `operands` are its arms.
ValueType operand_type(const Operation& info, std::span<const Expr> operands) {
  ValueType widest = ValueType::boolean;
  for (const Expr& operand : operands) widest = std::max(widest, operand.type());
  const bool needs_bits = info.typing == Typing::bitwise || info.typing == Typing::shift;
  if (needs_bits && is_real(widest)) {
    fail("'{}' needs integers or truth values, but got a float", info.name);
  }
  if (info.typing == Typing::single) return ValueType::real;
  if (info.typing == Typing::real) return std::max(widest, ValueType::real);
  if (info.typing == Typing::bitwise || info.typing == Typing::select) return widest;
  return std::max(widest, ValueType::integer);
}

/// The operations on floats that have an exact result on integers, as they do in Python.
std::optional<Expr> kept_exact(Op op, const std::vector<Expr>& operands) {
  if (is_real(operands[0].type())) return std::nullopt;
  if (op == Op::floor || op == Op::ceil) return convert(operands[0], ValueType::integer);
  if (op != Op::pow) return std::nullopt;
  const Node& exponent = node_of(operands[1]);
  if (exponent.op != Op::constant || is_real(exponent.type) || exponent.integer < 0) {
    return std::nullopt;
  }
  Expr result = 1;
  Expr square = operands[0];
  for (std::int64_t bits = exponent.integer; bits != 0; bits >>= 1) {
    if ((bits & 1) != 0) result = result * square;
    square = square * square;
  }
  return result;
}

/// For a commutative operation: `x op neutral` is x, and `x op absorbing` is `absorbing`.
std::optional<Expr> without_constant(const Node& node, int neutral, std::optional<int> absorbing) {
  for (std::size_t side = 0; side < 2; ++side) {
    if (is(node.operands[side], neutral)) return node.operands[1 - side];
    if (absorbing && is(node.operands[side], *absorbing)) return node.operands[side];
  }
  return std::nullopt;
}

/// Only what holds for every value, NaN and -0.0 included.
std::optional<Expr> simplified(const Node& node) {
  const Expr& a = node.operands.front();
  const Expr& b = node.operands.back();
  const bool real = is_real(node.type);
  const int all_bits = node.type == ValueType::boolean ? 1 : -1;
  const auto when = [](bool holds, const Expr& result) {
    return holds ? std::optional(result) : std::nullopt;
  };
  switch (node.op) {
    case Op::add: return real ? std::nullopt : without_constant(node, 0, {});
    case Op::multiply: return without_constant(node, 1, real ? std::nullopt : std::optional(0));
    case Op::subtract:
    case Op::shift_left:
    case Op::shift_right: return when(is(b, 0), a);
    case Op::divide: return when(is(b, 1), a);
    case Op::floor_divide: return when(!real && is(b, 1), a);
    case Op::pow: return is(b, 2) ? a * a : when(is(b, 1), a);
    case Op::min:
    case Op::max: return when(same(a, b), a);
    case Op::bit_and: return same(a, b) ? a : without_constant(node, all_bits, 0);
    case Op::bit_or: return same(a, b) ? a : without_constant(node, 0, all_bits);
    case Op::bit_xor: return without_constant(node, 0, {});
    case Op::negate:
    case Op::bit_not:
      return node_of(a).op == node.op ? std::optional(node_of(a).operands[0]) : std::nullopt;
    case Op::select:
      return is(a, 1) ? node.operands[1] : when(is(a, 0) || same(node.operands[1], b), b);
    default: return std::nullopt;
  }
}

Expr folded(const Node& node) {
  std::vector<Value> values;
  values.reserve(node.operands.size());
  for (const Expr& operand : node.operands) {
    values.push_back({node_of(operand).integer, node_of(operand).real});
  }
  const Value value = detail::apply(node, values);
  Node constant;
  constant.type = node.type;
  constant.integer = value.integer;
  constant.real = value.real;
  return intern(std::move(constant));
}

Expr finish(Op op, ValueType type, std::vector<Expr> operands) {
  Node node;
  node.op = op;
  node.type = type;
  node.operands = std::move(operands);
  if (std::ranges::all_of(node.operands, is_constant)) return folded(node);
  if (auto simpler = simplified(node)) return *simpler;
  return intern(std::move(node));
}

}  // namespace

std::span<const Operation> operations() { return kOperations; }

const Operation& operation(Op op) { return kOperations.at(static_cast<std::size_t>(op)); }

const Expr& require_truth(const Expr& value, std::string_view user) {
  if (value.type() != ValueType::boolean) {
    fail("{} needs a truth value, but got {}; to test a number x, write `x != 0`", user,
         type_phrase(value.type()));
  }
  return value;
}

Expr make(Op op, std::vector<Expr> operands) {
  const Operation& info = operation(op);
  if (info.typing == Typing::given || operands.size() != info.arity) {
    fail<InternalError>("cannot make '{}' of {} operands", info.name, operands.size());
  }
  if (auto exact = kept_exact(op, operands)) return *exact;
  std::span<Expr> values = operands;
  if (info.typing == Typing::select) {
    require_truth(operands[0], "the condition of 'where'");
    values = values.subspan(1);
  }
  const ValueType type = operand_type(info, values);
  for (Expr& value : values) value = promote(value, type);
  return finish(op, info.typing == Typing::comparison ? ValueType::boolean : type,
                std::move(operands));
}

Expr convert(const Expr& value, ValueType type) {
  if (value.type() == type) return value;
  if (type == ValueType::boolean) return value != 0;
  return finish(Op::convert, type, {value});
}

Expr promote(const Expr& value, ValueType type) {
  const bool has_more_bits = node_of(value).op == Op::load && node_of(value).storage == DType::fp64;
  if (type != ValueType::real64 || !has_more_bits) return convert(value, type);
  Node load = node_of(value);
  load.type = type;
  return intern(std::move(load));
}

}  // namespace flashjit::detail
