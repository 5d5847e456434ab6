#include "generator/emit/expression.hpp"

#include <array>
#include <bit>
#include <cmath>
#include <limits>
#include <numbers>
#include <ranges>
#include <unordered_map>
#include <unordered_set>

#include <fmt/core.h>

#include "generator/analysis/algebra.hpp"
#include "generator/analysis/ranges.hpp"
#include "generator/expr/operations.hpp"
#include "support/fail.hpp"

namespace flashjit::detail {
namespace {

using fmt::format;
using NodeSet = std::unordered_set<const Node*>;

std::string integer_literal(std::int64_t value) {
  // The magnitude of a type's least number does not fit the type.
  if (value == std::numeric_limits<std::int64_t>::min()) return format("({}LL - 1)", value + 1);
  if (value == std::numeric_limits<std::int32_t>::min()) return format("({} - 1)", value + 1);
  const std::string digits = format("{}{}", value, Range{value, value}.fits_32_bits() ? "" : "LL");
  return value < 0 ? "(" + digits + ")" : digits;
}

std::string real_literal(float value) {
  if (!std::isnormal(value) && value != 0) {
    return format("float_from_bits({:#010x}u)", std::bit_cast<std::uint32_t>(value));
  }
  // The shortest digits that read back as the same float.
  std::string digits = format("{}", value);
  digits += digits.find_first_of(".e") == std::string::npos ? ".0f" : "f";
  return std::signbit(value) ? "(" + digits + ")" : digits;
}

std::string literal(const Node& node) {
  if (node.type == ValueType::boolean) return node.integer != 0 ? "true" : "false";
  return node.type == ValueType::real ? real_literal(node.real) : integer_literal(node.integer);
}

std::string variable_text(Variable variable) {
  const bool in_context = variable != Variable::score && variable != Variable::q &&
                          variable != Variable::kv && variable < Variable::q_first;
  return format("{}{}", in_context ? "at." : "", variable_name(variable));
}

std::string_view storage_name(DType storage) {
  constexpr std::array<std::string_view, 10> kNames{"Boolean", "Int8", "Uint8", "Int16", "Int32",
                                                    "Int64",   "Fp16", "Bf16",  "Fp32",  "Fp64"};
  return kNames.at(static_cast<std::size_t>(storage));
}

std::string input_text(const Analysis& analysis, const Node& node) {
  return format("at.bindings.inputs[{}]", analysis.input_index(node.name));
}

/// The arguments that name one element. An unsigned index needs no test for being negative.
std::string element_arguments(const Analysis& analysis, Ranges& ranges, const Node& load,
                              std::span<const std::string> indices) {
  std::string text = input_text(analysis, load);
  for (std::size_t axis = 0; axis < indices.size(); ++axis) {
    const bool forward =
        ranges(load.operands[axis]).within(0, std::numeric_limits<std::int32_t>::max());
    text += forward ? format(", u32({})", indices[axis]) : ", " + indices[axis];
  }
  return text;
}

bool is_step(const Node& node) {
  return node.type != ValueType::real || node.op == Op::floor || node.op == Op::ceil ||
         node.op == Op::floor_divide || node.op == Op::modulo;
}

/// The reals whose last bit can flip a comparison, an index or a verdict. Those that depend on
/// `score` are left out, since its last bit is not reproducible anyway.
NodeSet exact_reals(const Analysis& analysis, const std::vector<Expr>& order) {
  NodeSet exact;
  for (const Summary& summary : analysis.tiles.summaries) exact.insert(&summary.value.node());
  for (const Expr& expr : std::views::reverse(order)) {
    if (!is_step(expr.node()) && !exact.contains(&expr.node())) continue;
    for (const Expr& operand : expr.node().operands) {
      if (!depends_on(operand, Variable::score)) exact.insert(&operand.node());
    }
  }
  return exact;
}

/// The operations on reals that have only one form.
std::string plain_real(Op op, const std::string& a, const std::string& b) {
  switch (op) {
    case Op::negate: return "-" + a;
    case Op::abs: return format("fabsf({})", a);
    case Op::min: return format("fminf({}, {})", a, b);
    case Op::max: return format("fmaxf({}, {})", a, b);
    case Op::floor_divide: return format("real_floor_divide({}, {})", a, b);
    case Op::modulo: return format("real_modulo({}, {})", a, b);
    case Op::pow: return format("powf({}, {})", a, b);
    default: return format("{}f({})", operation(op).name, a);
  }
}

std::string exact_real(Op op, const std::string& a, const std::string& b) {
  switch (op) {
    case Op::add: return format("exact_add({}, {})", a, b);
    case Op::subtract: return format("exact_add({}, -{})", a, b);
    case Op::multiply: return format("exact_multiply({}, {})", a, b);
    case Op::divide: return format("exact_divide({}, {})", a, b);
    // The device's float functions may be a few units off in the last place; its doubles are not.
    case Op::pow: return format("float(::pow(double({}), double({})))", a, b);
    case Op::exp:
    case Op::exp2:
    case Op::log:
    case Op::log2:
    case Op::tanh:
    case Op::sin:
    case Op::cos:
    case Op::erf: return format("float(::{}(double({})))", operation(op).name, a);
    default: return plain_real(op, a, b);
  }
}

/// A divisor that is the same for a whole tile becomes a factor that is computed once.
std::string fast_quotient(const Expr& divisor, const std::string& a, const std::string& b) {
  const Node& node = divisor.node();
  if (node.op == Op::constant) {
    const float reciprocal = 1 / node.real;
    return std::isnormal(reciprocal) ? format("{} * {}", a, real_literal(reciprocal))
                                     : exact_real(Op::divide, a, b);
  }
  const bool varies = depends_on(divisor, Variable::score) || depends_on(divisor, Variable::q) ||
                      depends_on(divisor, Variable::kv);
  return varies ? format("fast_divide({}, {})", a, b) : format("{} * fast_divide(1.0f, {})", a, b);
}

std::string fast_real(const Node& node, const std::string& a, const std::string& b) {
  switch (node.op) {
    case Op::add:
    case Op::subtract:
    case Op::multiply: return format("{} {} {}", a, operation(node.op).name, b);
    case Op::divide: return fast_quotient(node.operands[1], a, b);
    case Op::exp:
      return format("fast_exp2({} * {})", a, real_literal(std::numbers::log2e_v<float>));
    case Op::log: return format("fast_log2({}) * {}", a, real_literal(std::numbers::ln2_v<float>));
    case Op::exp2:
    case Op::log2:
    case Op::tanh: return format("fast_{}({})", operation(node.op).name, a);
    default: return plain_real(node.op, a, b);
  }
}

std::string wrapping_integer(Op op, const std::string& a, const std::string& b) {
  if (op == Op::negate) return format("i64(0 - u64({}))", a);
  if (op == Op::abs) return format("{0} < 0 ? i64(0 - u64({0})) : {0}", a);
  return format("i64(u64({}) {} u64({}))", a, operation(op).name, b);
}

class Emitter {
 public:
  Emitter(const Analysis& analysis, std::span<const Expr> roots, std::span<const Expr> read_already)
      : analysis_(analysis), ranges_(analysis.tiles) {
    for (std::size_t i = 0; i < read_already.size(); ++i) {
      const Expr& load = read_already[i];
      values_.emplace(&load.node(), declare(type(load), format("reads.value_{}", i)));
    }
    const std::vector<Expr> order = topological_order(roots);
    exact_ = exact_reals(analysis, order);
    const NodeSet needed = needed_nodes(roots, order);
    for (const Expr& expr : order) {
      if (needed.contains(&expr.node()) && !values_.contains(&expr.node()))
        values_.emplace(&expr.node(), emit(expr));
    }
    for (const Expr& root : roots) statements_.values.push_back(value(root));
  }

  Statements take() && { return std::move(statements_); }

 private:
  /// For `float(abs(x))` this gives x: a float's sign is dropped for free, an integer's is not.
  const Expr* converted_distance(const Node& node) {
    if (node.op != Op::convert || node.type != ValueType::real) return nullptr;
    const Expr& operand = node.operands[0];
    const bool distance = operand.node().op == Op::abs && !ranges_(operand).wraps;
    return distance ? operand.node().operands.data() : nullptr;
  }

  NodeSet needed_nodes(std::span<const Expr> roots, const std::vector<Expr>& order) {
    NodeSet needed;
    for (const Expr& root : roots) needed.insert(&root.node());
    for (const Expr& expr : std::views::reverse(order)) {
      if (!needed.contains(&expr.node()) || values_.contains(&expr.node())) continue;
      const Expr* const inner = converted_distance(expr.node());
      for (const Expr& operand : expr.node().operands) {
        needed.insert(inner != nullptr ? &inner->node() : &operand.node());
      }
    }
    return needed;
  }

  const std::string& value(const Expr& expr) const { return values_.at(&expr.node()); }

  std::string_view type(const Expr& expr) {
    if (expr.type() == ValueType::integer) return ranges_(expr).fits_32_bits() ? "int" : "i64";
    return expr.type() == ValueType::real ? "float" : "bool";
  }

  std::string declare(std::string_view type, const std::string& initialiser) {
    std::string name = format("t{}", num_temporaries_++);
    statements_.text += format("const {} {} = {};\n", type, name, initialiser);
    return name;
  }

  std::string emit(const Expr& expr) {
    const Node& node = expr.node();
    switch (node.op) {
      case Op::constant: return literal(node);
      case Op::variable: return variable_text(node.variable);
      case Op::summary_min: return format("summary_{}.min", node.integer);
      case Op::summary_max: return format("summary_{}.max", node.integer);
      case Op::scan_min: return scan(expr) + ".min";
      case Op::scan_max: return scan(expr) + ".max";
      case Op::scalar:
        return declare(type(expr),
                       format("at.bindings.scalars[{}].{}", analysis_.scalar_index(node.name),
                              node.type == ValueType::real ? "real" : "integer"));
      case Op::load: return declare(type(expr), load(node));
      default: return declare(type(expr), computation(expr));
    }
  }

  std::string load(const Node& node) {
    std::vector<std::string> indices;
    indices.reserve(node.operands.size());
    for (const Expr& index : node.operands) indices.push_back(value(index));
    return format("load_element<storage::{}>({})", storage_name(node.storage),
                  element_arguments(analysis_, ranges_, node, indices));
  }

  /// One scan gives both bounds.
  std::string scan(const Expr& expr) {
    const Node& node = expr.node();
    const std::string input = input_text(analysis_, node);
    std::string call = format("scan_elements<storage::{}>({}", storage_name(node.storage), input);
    for (std::size_t axis = 0; axis < node.operands.size() / 2; ++axis) {
      call += format(", places_on_axis({}, {}, {}.sizes[{}])", value(node.operands[2 * axis]),
                     value(node.operands[2 * axis + 1]), input, axis);
    }
    std::string& name = scans_[call];
    if (name.empty()) name = declare(format("Bounds<{}>", type(expr)), call + ")");
    return name;
  }

  std::string computation(const Expr& expr) {
    const Node& node = expr.node();
    if (const Expr* inner = converted_distance(node)) {
      return format("fabsf(float({}))", value(*inner));
    }
    const std::string& a = value(node.operands.front());
    const std::string& b = value(node.operands.back());
    if (node.op == Op::select) return format("{} ? {} : {}", a, value(node.operands[1]), b);
    if (node.op == Op::convert) {
      const bool truncates = node.operands[0].type() == ValueType::real;
      return format("{}({})", truncates ? "to_int64" : type(expr), a);
    }
    if (node.type == ValueType::real) {
      if (exact_.contains(&node)) return exact_real(node.op, a, b);
      // The one fast form that is too coarse for fp32 results.
      if (node.op == Op::tanh && analysis_.variant.dtype() == fp32) return format("tanhf({})", a);
      return fast_real(node, a, b);
    }
    if (node.type == ValueType::integer) return integer(expr);
    switch (node.op) {
      case Op::bit_not: return "!" + a;
      case Op::bit_and: return format("{} && {}", a, b);
      case Op::bit_or: return format("{} || {}", a, b);
      case Op::bit_xor: return format("{} != {}", a, b);
      default: return format("{} {} {}", a, operation(node.op).name, b);
    }
  }

  /// Computes in `int` if the operands and the result all fit one.
  std::string integer(const Expr& expr) {
    const Expr& left = expr.node().operands.front();
    const Expr& right = expr.node().operands.back();
    const bool narrow = type(expr) == "int" && type(left) == "int" && type(right) == "int";
    const auto operand = [&](const Expr& x) {
      return narrow || type(x) == "i64" ? value(x) : format("i64({})", value(x));
    };
    const std::string text = integer_operation(expr, operand(left), operand(right), narrow);
    return narrow || type(expr) == "i64" ? text : format("int({})", text);
  }

  std::string integer_operation(const Expr& expr, const std::string& a, const std::string& b,
                                bool narrow) {
    const Op op = expr.node().op;
    switch (op) {
      case Op::floor_divide:
      case Op::modulo: return division(expr.node(), a, b, narrow);
      case Op::shift_left: return format("shift_left({}, {})", a, b);
      case Op::shift_right: return format("shift_right({}, {})", a, b);
      case Op::min: return format("{0} < {1} ? {0} : {1}", a, b);
      case Op::max: return format("{0} < {1} ? {1} : {0}", a, b);
      default: break;
    }
    if (ranges_(expr).wraps) return wrapping_integer(op, a, b);
    if (op == Op::abs) return format("{0} < 0 ? -{0} : {0}", a);
    if (operation(op).arity == 1) return format("{}{}", operation(op).name, a);
    return format("{} {} {}", a, operation(op).name, b);
  }

  std::string division(const Node& node, const std::string& a, const std::string& b, bool narrow) {
    const bool quotient = node.op == Op::floor_divide;
    const std::int64_t divisor = integer_constant(node.operands[1]).value_or(0);
    if (const auto bits = static_cast<std::uint64_t>(divisor);
        divisor > 0 && std::has_single_bit(bits)) {
      return quotient ? format("{} >> {}", a, std::countr_zero(bits))
                      : format("{} & {}", a, integer_literal(divisor - 1));
    }
    if (ranges_(node.operands[0]).min >= 0 && ranges_(node.operands[1]).min > 0) {
      return format("{0}({1}({2}) {3} {1}({4}))", narrow ? "int" : "i64", narrow ? "u32" : "u64", a,
                    quotient ? '/' : '%', b);
    }
    return format("{}({}, {})", quotient ? "floor_quotient" : "floor_remainder", a, b);
  }

  const Analysis& analysis_;
  Ranges ranges_;
  NodeSet exact_;
  std::unordered_map<const Node*, std::string> values_;
  std::unordered_map<std::string, std::string> scans_;
  Statements statements_;
  int num_temporaries_ = 0;
};

}  // namespace

Statements emit_statements(const Analysis& analysis, std::span<const Expr> roots,
                           std::span<const Expr> read_already) {
  return Emitter(analysis, roots, read_already).take();
}

std::string emit_gradient_offset(const Analysis& analysis, const Expr& load,
                                 std::span<const std::string> index_values) {
  const Node& node = load.node();
  if (node.op != Op::load || node.operands.size() != index_values.size()) {
    fail<InternalError>("a gradient's offset needs a load and one value for each of its indices");
  }
  Ranges ranges;
  return format("element_number({})", element_arguments(analysis, ranges, node, index_values));
}

std::string_view holding_type(const Expr& value) {
  if (value.type() == ValueType::real) return "float";
  return Ranges()(value).fits_32_bits() ? "int" : "i64";
}

}  // namespace flashjit::detail
