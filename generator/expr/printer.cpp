#include <algorithm>
#include <charconv>
#include <cmath>
#include <unordered_set>

#include <fmt/core.h>

#include "generator/expr/operations.hpp"
#include "generator/expr/syntax.hpp"
#include "support/text.hpp"

namespace flashjit::detail {
namespace {

// A deeper part gets a name, which keeps any text within the parser's limit on nesting.
constexpr int kMaxHeight = 32;

struct Printed {
  std::string text;
  Level level = Level::atom;
  int height = 0;
};

/// The shortest text that reads back as `value`, which the parser rounds by way of a double.
std::string real_text(float value) {
  if (std::isnan(value)) return "nan";
  if (std::isinf(value)) return value < 0 ? "-inf" : "inf";
  std::string text = fmt::format("{}", value);
  double read = 0;
  std::from_chars(text.data(), text.data() + text.size(), read);
  if (static_cast<float>(read) != value) text = fmt::format("{}", static_cast<double>(value));
  return text.find_first_of(".e") == std::string::npos ? text + ".0" : text;
}

std::string real64_text(double value) {
  if (std::isnan(value)) return "double(nan)";
  const std::string text = fmt::format("{}", value);
  return fmt::format("double({}{})", text,
                     text.find_first_of(".ei") == std::string::npos ? ".0" : "");
}

Printed constant_text(const Node& node) {
  if (node.type == ValueType::real64) return {real64_text(node.real)};
  if (node.type == ValueType::boolean) return {node.integer != 0 ? "true" : "false"};
  std::string text = node.type == ValueType::real ? real_text(static_cast<float>(node.real))
                                                  : std::to_string(node.integer);
  const Level level = text[0] == '-' ? Level::unary : Level::atom;
  return {std::move(text), level};
}

std::string_view spelling(const Node& node) {
  if (node.op == Op::convert && node.type == ValueType::real64) return "double";
  if (node.op == Op::convert) return node.type == ValueType::real ? "float" : "int";
  if (node.type == ValueType::boolean) {
    if (node.op == Op::bit_and) return "&&";
    if (node.op == Op::bit_or) return "||";
    if (node.op == Op::bit_not) return "!";
  }
  return operation(node.op).name;
}

std::string wrapped(const Printed& operand, Level user, Level least) {
  const bool unclear = (user == Level::comparison && is_bitwise(operand.level)) ||
                       (user == Level::logical_or && operand.level == Level::logical_and);
  return operand.level < least || unclear ? "(" + operand.text + ")" : operand.text;
}

std::string list_of(std::span<const Printed> operands) {
  return joined(operands, [](const Printed& operand) { return operand.text; });
}

Printed node_text(const Node& node, std::span<const Printed> operands) {
  const std::string_view name = spelling(node);
  switch (node.op) {
    case Op::constant: return constant_text(node);
    case Op::variable: return {std::string(variable_name(node.variable))};
    case Op::scalar: return {node.name};
    case Op::load: {
      const std::string element = fmt::format("{}[{}]", node.name, list_of(operands));
      return {node.type == ValueType::real64 ? "double(" + element + ")" : element};
    }
    case Op::summary_min:
    case Op::summary_max: return {fmt::format("{}({})", name, node.integer)};
    case Op::scan_min:
    case Op::scan_max: return {fmt::format("{}({}, {})", name, node.name, list_of(operands))};
    default: break;
  }
  if (operation(node.op).is_function()) return {fmt::format("{}({})", name, list_of(operands))};
  if (operands.size() == 1) {
    return {std::string(name) + wrapped(operands[0], Level::unary, Level::atom), Level::unary};
  }
  const Level level = find_word(name, Word::Form::infix)->level;
  const Level left = level == Level::comparison ? tighter(level) : level;
  return {fmt::format("{} {} {}", wrapped(operands[0], level, left), name,
                      wrapped(operands[1], level, tighter(level))),
          level};
}

std::string declarations(const Expr& expr) {
  Symbols symbols;
  symbols.add_those_in(expr);
  std::string text;
  for (const Input& input : symbols.inputs()) {
    text += fmt::format("input {}: {}{}; ", input.name(), name_of(input.dtype()),
                        input.rank() > 1 ? fmt::format(" rank {}", input.rank()) : "");
  }
  const auto default_text = [](auto value) { return fmt::format(" = {}", value); };
  for (const Scalar& scalar : symbols.scalars()) {
    const std::optional<Number> fallback = scalar.fallback();
    std::string value = fallback ? std::visit(default_text, *fallback) : "";
    if (value.ends_with("= -0")) value += ".0";  // the integer -0 has no sign
    text += fmt::format("scalar {}: {}{}; ", scalar.name(),
                        scalar.type() == ValueType::real ? "float" : "int", value);
  }
  return text;
}

}  // namespace

std::string print_expression(const Expr& expr) {
  const std::vector<Expr> order = topological_order({&expr, 1});
  ExprMap<int> uses;
  std::unordered_set<std::string_view> taken;
  for (const Expr& part : order) {
    taken.insert(node_of(part).name);
    for (const Expr& operand : node_of(part).operands) ++uses[operand];
  }

  ExprMap<Printed> printed;
  std::string bindings;
  int next_name = 0;
  for (const Expr& part : order) {
    const Node& node = node_of(part);
    std::vector<Printed> operands;
    int height = 0;
    for (const Expr& operand : node.operands) {
      operands.push_back(printed.at(operand));
      height = std::max(height, operands.back().height + 1);
    }
    Printed result = node_text(node, operands);
    result.height = height;
    if (height > 0 && !same(part, expr) && (uses[part] > 1 || height >= kMaxHeight)) {
      std::string name;
      while (name.empty() || taken.contains(name)) name = fmt::format("t{}", next_name++);
      bindings += fmt::format("let {} = {}; ", name, result.text);
      result = {name};
    }
    printed.emplace(part, std::move(result));
  }
  return bindings + printed.at(expr).text;
}

}  // namespace flashjit::detail

std::string flashjit::Expr::str() const {
  return detail::declarations(*this) + detail::print_expression(*this);
}
