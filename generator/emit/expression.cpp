#include "generator/emit/expression.hpp"

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <concepts>
#include <limits>
#include <numbers>
#include <optional>
#include <ranges>
#include <unordered_map>
#include <utility>

#include <fmt/core.h>

#include "generator/analysis/algebra.hpp"
#include "generator/analysis/ranges.hpp"
#include "generator/expr/operations.hpp"
#include "support/fail.hpp"

namespace flashjit::detail {
namespace {

using fmt::format;

std::string integer_literal(std::int64_t value) {
  // The magnitude of a type's least number does not fit the type.
  if (value == std::numeric_limits<std::int64_t>::min()) return format("({}LL - 1)", value + 1);
  if (value == std::numeric_limits<std::int32_t>::min()) return format("({} - 1)", value + 1);
  const std::string digits = format("{}{}", value, Range{value, value}.fits_32_bits() ? "" : "LL");
  return value < 0 ? "(" + digits + ")" : digits;
}

std::string bits_literal(float value) {
  return format("float_from_bits({:#010x}u)", std::bit_cast<std::uint32_t>(value));
}

std::string bits_literal(double value) {
  return format("double_from_bits({:#018x}ULL)", std::bit_cast<std::uint64_t>(value));
}

template <class Real>
std::string real_literal(Real value) {
  if (!std::isnormal(value) && value != 0) return bits_literal(value);
  // The shortest digits that read back as the same number.
  std::string digits = format("{}", value);
  if (digits.find_first_of(".e") == std::string::npos) digits += ".0";
  if (std::same_as<Real, float>) digits += 'f';
  return std::signbit(value) ? "(" + digits + ")" : digits;
}

std::string literal(const Node& node) {
  if (node.type == ValueType::boolean) return node.integer != 0 ? "true" : "false";
  if (node.type == ValueType::integer) return integer_literal(node.integer);
  return node.type == ValueType::real ? real_literal(static_cast<float>(node.real))
                                      : real_literal(node.real);
}

std::string variable_text(Variable variable) {
  const bool in_context = variable != Variable::score && variable != Variable::q &&
                          variable != Variable::kv && variable < Variable::q_first;
  return format("{}{}", in_context ? "at." : "", variable_name(variable));
}

std::string_view storage_of(const Node& read) {
  if (read.type == ValueType::real64) return "UnroundedFp64";
  constexpr std::array<std::string_view, 10> kNames{"Boolean", "Int8", "Uint8", "Int16", "Int32",
                                                    "Int64",   "Fp16", "Bf16",  "Fp32",  "Fp64"};
  return kNames.at(static_cast<std::size_t>(read.storage));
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
  // No last bit makes a NaN.
  if (node.op == Op::not_equal && same(node.operands[0], node.operands[1])) return false;
  return !is_real(node.type) || node.op == Op::floor || node.op == Op::ceil ||
         node.op == Op::floor_divide || node.op == Op::modulo;
}

/// The reals whose last bit can flip a comparison, an index or a verdict. Those that depend on
/// `score` are left out, since its last bit is not reproducible anyway.
ExprSet exact_reals(const Analysis& analysis, std::span<const Expr> roots, Rounding rounding) {
  ExprSet exact;
  for (const Summary& summary : analysis.tiles.summaries) exact.insert(summary.value);
  for (const Expr& root : roots) {
    if (!is_real(root.type()) || rounding == Rounding::exact) exact.insert(root);
  }
  const std::vector<Expr> order = topological_order(roots);
  for (const Expr& expr : std::views::reverse(order)) {
    if (!is_step(node_of(expr)) && !exact.contains(expr)) continue;
    for (const Expr& operand : node_of(expr).operands) {
      if (!depends_on(operand, Variable::score)) exact.insert(operand);
    }
  }
  return exact;
}

/// The language names its functions as C does. `suffix` is "f" for floats.
std::string library_call(Op op, std::string_view suffix, const std::string& a,
                         const std::string& b) {
  const bool has_prefix = op == Op::abs || op == Op::min || op == Op::max;
  return format("::{}{}{}({})", has_prefix ? "f" : "", operation(op).name, suffix,
                operation(op).arity == 1 ? a : a + ", " + b);
}

/// Rounded once, and never fused with a neighbour.
std::string plain_real(const Node& node, const std::string& a, const std::string& b) {
  switch (node.op) {
    case Op::add: return format("exact_add({}, {})", a, b);
    case Op::subtract: return format("exact_add({}, -{})", a, b);
    case Op::multiply: return format("exact_multiply({}, {})", a, b);
    case Op::divide: return format("exact_divide({}, {})", a, b);
    case Op::negate: return "-" + a;
    case Op::floor_divide: return format("real_floor_divide({}, {})", a, b);
    case Op::modulo: return format("real_modulo({}, {})", a, b);
    case Op::round_bf16:
    case Op::round_fp16: return format("{}({})", operation(node.op).name, a);
    default: return library_call(node.op, node.type == ValueType::real ? "f" : "", a, b);
  }
}

/// The device's float functions may be a few units off in the last place; its doubles are not.
std::string exact_real(const Node& node, const std::string& a, const std::string& b) {
  if (!is_transcendental(node.op)) return plain_real(node, a, b);
  return format("float({})", library_call(node.op, "", "double(" + a + ")", "double(" + b + ")"));
}

using Factors = std::pair<std::string, std::string>;

/// The fast forms that end in a multiplication. A divisor that is the same for a whole tile becomes
/// a factor that is computed once.
std::optional<Factors> fast_factors(const Node& node, const std::string& a, const std::string& b) {
  if (node.op == Op::multiply) return Factors{a, b};
  if (node.op == Op::log) {
    return Factors{format("fast_log2({})", a), real_literal(std::numbers::ln2_v<float>)};
  }
  if (node.op != Op::divide) return std::nullopt;
  const Expr& divisor = node.operands[1];
  if (node_of(divisor).op == Op::constant) {
    const float reciprocal = 1 / static_cast<float>(node_of(divisor).real);
    if (!std::isnormal(reciprocal)) return std::nullopt;
    return Factors{a, real_literal(reciprocal)};
  }
  if (!is_uniform(divisor)) return std::nullopt;
  return Factors{a, format("fast_divide(1.0f, {})", b)};
}

/// A factor of the score that is the same for a whole tile joins the scale, as a softcap's does.
Factors with_joint_scale(const Node& node, const Factors& factors) {
  const auto joins = [&](std::size_t score) {
    return same(node.operands[score], variable(Variable::score)) &&
           is_uniform(node.operands[1 - score]);
  };
  if (node.op == Op::log || !(joins(0) || joins(1))) return factors;
  return {"product", format("joint_scale(scale, {})", joins(0) ? factors.second : factors.first)};
}

std::string wrapping_integer(Op op, const std::string& a, const std::string& b) {
  if (op == Op::negate) return format("i64(0 - u64({}))", a);
  if (op == Op::abs) return format("{0} < 0 ? i64(0 - u64({0})) : {0}", a);
  return format("i64(u64({}) {} u64({}))", a, operation(op).name, b);
}

class Emitter {
 public:
  Emitter(const Analysis& analysis, std::span<const Expr> roots, std::span<const Expr> read_already,
          Rounding rounding)
      : analysis_(analysis),
        ranges_(analysis.tiles),
        has_product_(rounding == Rounding::as_in_score) {
    for (std::size_t i = 0; i < read_already.size(); ++i) {
      const Expr& load = read_already[i];
      values_.emplace(load, declare(type(load), format("reads.value_{}", i)));
    }
    const std::vector<Expr> order = topological_order(roots);
    // What a derivative compares must not change how the score function itself is rounded.
    const Expr score = analysis.variant.score();
    const bool has_score =
        rounding == Rounding::as_in_score ||
        (!roots.empty() && analysis.has_score_function() && same(roots.front(), score));
    exact_ = exact_reals(analysis, has_score ? std::span(&score, 1) : roots, rounding);
    const ExprSet needed = needed_nodes(roots, order);
    for (const Expr& expr : order) {
      if (needed.contains(expr) && !values_.contains(expr)) values_.emplace(expr, emit(expr));
    }
    for (const Expr& root : roots) statements_.values.push_back(value(root));
  }

  Statements take() && { return std::move(statements_); }

 private:
  /// For `float(abs(x))` this gives x: a float's sign is dropped for free, an integer's is not.
  const Expr* converted_distance(const Node& node) {
    if (node.op != Op::convert || node.type != ValueType::real) return nullptr;
    const Expr& operand = node.operands[0];
    const bool distance = node_of(operand).op == Op::abs && !ranges_(operand).wraps;
    return distance ? node_of(operand).operands.data() : nullptr;
  }

  ExprSet needed_nodes(std::span<const Expr> roots, const std::vector<Expr>& order) {
    ExprSet needed;
    for (const Expr& root : roots) needed.insert(root);
    for (const Expr& expr : std::views::reverse(order)) {
      if (!needed.contains(expr) || values_.contains(expr)) continue;
      const Expr* const inner = converted_distance(node_of(expr));
      for (const Expr& operand : node_of(expr).operands) {
        needed.insert(inner != nullptr ? *inner : operand);
      }
    }
    return needed;
  }

  const std::string& value(const Expr& expr) const { return values_.at(expr); }

  std::string_view type(const Expr& expr) {
    if (expr.type() == ValueType::integer) return ranges_(expr).fits_32_bits() ? "int" : "i64";
    return is_real(expr.type()) ? holding_type(expr) : "bool";
  }

  std::string declare(std::string_view type, const std::string& initialiser) {
    std::string name = format("t{}", num_temporaries_++);
    statements_.text += format("const {} {} = {};\n", type, name, initialiser);
    return name;
  }

  std::string emit(const Expr& expr) {
    const Node& node = node_of(expr);
    switch (node.op) {
      case Op::constant: return literal(node);
      case Op::variable:
        if (node.variable != Variable::score || !has_product_) return variable_text(node.variable);
        products_.emplace(expr, Factors{"product", "scale"});
        return declare("float", "exact_multiply(product, scale)");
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
    return format("load_element<storage::{}>({})", storage_of(node),
                  element_arguments(analysis_, ranges_, node, indices));
  }

  /// One scan gives both bounds.
  std::string scan(const Expr& expr) {
    const Node& node = node_of(expr);
    const std::string input = input_text(analysis_, node);
    std::string call = format("scan_elements<storage::{}>({}", storage_of(node), input);
    for (std::size_t axis = 0; axis < node.operands.size() / 2; ++axis) {
      call += format(", places_on_axis({}, {}, {}.sizes[{}])", value(node.operands[2 * axis]),
                     value(node.operands[2 * axis + 1]), input, axis);
    }
    std::string& name = scans_[call];
    if (name.empty()) name = declare(format("Bounds<{}>", type(expr)), call + ")");
    return name;
  }

  std::string computation(const Expr& expr) {
    const Node& node = node_of(expr);
    if (const Expr* inner = converted_distance(node)) {
      return format("fabsf(float({}))", value(*inner));
    }
    const std::string& a = value(node.operands.front());
    const std::string& b = value(node.operands.back());
    if (node.op == Op::select) return format("{} ? {} : {}", a, value(node.operands[1]), b);
    if (node.op == Op::convert) {
      const bool truncates = is_real(node.operands[0].type()) && !is_real(node.type);
      return format("{}({})", truncates ? "to_int64" : type(expr), a);
    }
    if (node.type == ValueType::real64) return plain_real(node, a, b);
    if (node.type == ValueType::real) {
      return exact_.contains(expr) ? exact_real(node, a, b) : fast_real(expr, a, b);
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

  std::string fast_real(const Expr& expr, const std::string& a, const std::string& b) {
    const Node& node = node_of(expr);
    if (std::optional<Factors> factors = fast_factors(node, a, b)) {
      if (has_product_) factors = with_joint_scale(node, *factors);
      products_.emplace(expr, *factors);
      return format("exact_multiply({}, {})", factors->first, factors->second);
    }
    switch (node.op) {
      case Op::add:
      case Op::subtract: return fast_sum(node, a, b);
      case Op::divide:
        if (node_of(node.operands[1]).op == Op::constant) break;
        return format("fast_divide({}, {})", a, b);
      case Op::exp:
        return format("fast_exp2({} * {})", a, real_literal(std::numbers::log2e_v<float>));
      case Op::tanh:
        // The one fast form that is too coarse for fp32 results.
        if (analysis_.variant.dtype() == fp32) break;
        [[fallthrough]];
      case Op::exp2:
      case Op::log2: return format("fast_{}({})", operation(node.op).name, a);
      default: break;
    }
    return plain_real(node, a, b);
  }

  /// The compiler would choose what to fuse by the code around, and so round a score one way in
  /// the forward pass and another in the backward pass.
  std::string fast_sum(const Node& node, const std::string& a, const std::string& b) {
    const std::string_view sign = node.op == Op::subtract ? "-" : "";
    if (const auto right = products_.find(node.operands[1]); right != products_.end()) {
      return format("fmaf({}{}, {}, {})", sign, right->second.first, right->second.second, a);
    }
    if (const auto left = products_.find(node.operands[0]); left != products_.end()) {
      return format("fmaf({}, {}, {}{})", left->second.first, left->second.second, sign, b);
    }
    return plain_real(node, a, b);
  }

  /// Computes in `int` if the operands and the result all fit one.
  std::string integer(const Expr& expr) {
    const Expr& left = node_of(expr).operands.front();
    const Expr& right = node_of(expr).operands.back();
    const bool narrow = type(expr) == "int" && type(left) == "int" && type(right) == "int";
    const auto operand = [&](const Expr& x) {
      return narrow || type(x) == "i64" ? value(x) : format("i64({})", value(x));
    };
    const std::string text = integer_operation(expr, operand(left), operand(right), narrow);
    return narrow || type(expr) == "i64" ? text : format("int({})", text);
  }

  std::string integer_operation(const Expr& expr, const std::string& a, const std::string& b,
                                bool narrow) {
    const Op op = node_of(expr).op;
    switch (op) {
      case Op::floor_divide:
      case Op::modulo: return division(node_of(expr), a, b, narrow);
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
    const bool is_unsigned = narrow && ranges_(node.operands[0]).min >= 0;
    return format("{}({}, {})", quotient ? "floor_quotient" : "floor_remainder",
                  is_unsigned ? format("u32({})", a) : a, b);
  }

  const Analysis& analysis_;
  Ranges ranges_;
  bool has_product_;
  ExprSet exact_;
  ExprMap<Factors> products_;
  ExprMap<std::string> values_;
  std::unordered_map<std::string, std::string> scans_;
  Statements statements_;
  int num_temporaries_ = 0;
};

}  // namespace

Statements emit_statements(const Analysis& analysis, std::span<const Expr> roots,
                           std::span<const Expr> read_already, Rounding rounding) {
  return Emitter(analysis, roots, read_already, rounding).take();
}

std::string emit_function(std::string_view signature, std::string_view statements,
                          std::string_view result) {
  std::string text = fmt::format("  FJ_DEVICE static {} {{\n", signature);
  while (!statements.empty()) {
    const std::size_t end = std::min(statements.find('\n'), statements.size() - 1) + 1;
    const std::string_view line = statements.substr(0, end);
    text += "    ";
    text += line.substr(line.find_first_not_of(' '));
    statements.remove_prefix(end);
  }
  return text + fmt::format("    return {};\n  }}\n", result);
}

std::string emit_gradient_offset(const Analysis& analysis, const Expr& load,
                                 std::span<const std::string> index_values) {
  const Node& node = node_of(load);
  if (node.op != Op::load || node.operands.size() != index_values.size()) {
    fail<InternalError>("a gradient's offset needs a load and one value for each of its indices");
  }
  Ranges ranges;
  return format("element_number({})", element_arguments(analysis, ranges, node, index_values));
}

std::string emit_input_offset(const Analysis& analysis, const Expr& load,
                              std::span<const std::string> index_values) {
  Ranges ranges;
  return format("element_offset({})",
                element_arguments(analysis, ranges, node_of(load), index_values));
}

std::string_view storage_name(const Expr& load) { return storage_of(node_of(load)); }

std::string_view holding_type(const Expr& value) {
  if (is_real(value.type())) return value.type() == ValueType::real ? "float" : "double";
  return Ranges()(value).fits_32_bits() ? "int" : "i64";
}

}  // namespace flashjit::detail
