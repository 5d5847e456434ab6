#include <algorithm>
#include <array>
#include <ranges>

#include <fmt/format.h>

#include "generator/analysis/verdict.hpp"
#include "generator/emit/expression.hpp"
#include "generator/emit/kernel.hpp"
#include "generator/expr/operations.hpp"
#include "templates/common/parameters.cuh"

namespace flashjit::detail {
namespace {

/// A static member function that computes `statements` and returns `result`.
std::string function(std::string_view signature, std::string_view statements,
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

std::string function_of(const Analysis& analysis, std::string_view signature, const Expr& value) {
  const Statements code = emit_statements(analysis, std::array{value});
  return function(signature, code.text, code.values[0]);
}

/// Roughly how many instructions a node becomes.
int cost_of(const Node& node) {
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

/// Whether a copy of the score function for each of a thread's scores would be slow to compile.
bool is_bulky(const Expr& score) {
  constexpr int kMostInstructions = 64;
  int cost = 0;
  for (const Expr& term : topological_order(std::array{score})) {
    if (!is_uniform(term)) cost += cost_of(node_of(term));
    if (cost > kMostInstructions) return true;
  }
  return false;
}

std::string emit_summary(const Analysis& analysis, std::size_t index) {
  const Summary& summary = analysis.tiles.summaries[index];
  return fmt::format(
      "struct Summary{0} {{\n"
      "  using Type = {1};\n"
      "  static constexpr int kIndex = {0};\n"
      "  static constexpr bool kAlongQ = {2}, kAlongKv = {3}, kPerBatch = {4}, kPerHead = {5};\n"
      "{6}}};\n\n",
      index, holding_type(summary.value), along_q(summary.axis), along_kv(summary.axis),
      summary.per_batch, summary.per_head,
      function_of(analysis, "Type value(const Context& at, int q, int kv)", summary.value));
}

std::string emit_band(const Analysis& analysis) {
  const Band& band = analysis.tiles.band;
  const Statements code =
      emit_statements(analysis, std::array{band.q_min, band.q_max, band.kv_min, band.kv_max,
                                           band.diagonal_min, band.diagonal_max});
  std::string limits;
  for (std::size_t i = 0; i < code.values.size(); i += 2) {
    limits += fmt::format("{}{{int({}), int({})}}", i == 0 ? "" : ", ", code.values[i],
                          code.values[i + 1]);
  }
  return function("Band band(const Context& at)", code.text, "{" + limits + "}");
}

/// The first few loads of the residual that vary along a step's columns but not down its rows.
std::vector<Expr> column_loads(const Expr& residual, bool keys_outer) {
  constexpr std::size_t kMostLoads = 2;  // each takes registers in a loop that has few
  const Axis column = keys_outer ? Axis::query : Axis::key;
  const Axes axes({&residual, 1});
  const std::vector<Expr> order = topological_order({&residual, 1});
  ExprSet needed{residual};
  std::vector<Expr> loads;
  for (const Expr& term : std::views::reverse(order)) {
    if (!needed.contains(term)) continue;
    if (node_of(term).op == Op::load && axes(term) == column && loads.size() < kMostLoads) {
      loads.push_back(term);
    } else {
      for (const Expr& operand : node_of(term).operands) needed.insert(operand);
    }
  }
  return loads;
}

/// In two parts, so that the rows of a step can share what the mask reads for a column.
std::string emit_residual(const Analysis& analysis, bool keys_outer) {
  const std::vector<Expr> loads = column_loads(analysis.tiles.residual, keys_outer);
  const Statements reading = emit_statements(analysis, loads);
  std::string members;
  std::string mapped;
  for (std::size_t i = 0; i < loads.size(); ++i) {
    members += fmt::format("    {} value_{};\n", holding_type(loads[i]), i);
    mapped += fmt::format("{}change(value_{})", i == 0 ? "" : ", ", i);
  }
  const Statements code = emit_statements(analysis, std::array{analysis.tiles.residual}, loads);
  return fmt::format(
             "  struct ColumnReads {{\n{}"
             "    template <class Change>\n"
             "    FJ_DEVICE ColumnReads map(Change change) const {{ return {{{}}}; }}\n"
             "  }};\n",
             members, mapped) +
         function(fmt::format("ColumnReads read_column(const Context& at, int {})",
                              keys_outer ? "q" : "kv"),
                  reading.text, fmt::format("{{{}}}", fmt::join(reading.values, ", "))) +
         function("bool visible(const Context& at, int q, int kv, const ColumnReads& reads)",
                  code.text, code.values[0]);
}

std::string emit_verdict(const Analysis& analysis) {
  const TileAnalysis& tiles = analysis.tiles;
  std::string lookups;
  std::string visits;
  for (std::size_t i = 0; i < tiles.summaries.size(); ++i) {
    lookups += fmt::format("const auto summary_{0} = bounds(Summary{0}{{}});\n", i);
    visits += fmt::format(" visit(Summary{}{{}});", i);
  }
  const Statements code =
      emit_statements(analysis, std::array{tiles.maybe_visible, tiles.all_visible});
  return "  template <class Lookup>\n" +
         function(
             "Verdict verdict(const Context& at, int q_first, int q_last, int kv_first,\n"
             "                                   int kv_last, Lookup bounds)",
             lookups + code.text, fmt::format("{{{}, {}}}", code.values[0], code.values[1])) +
         fmt::format(
             "  template <class Visit>\n"
             "  FJ_DEVICE static void for_each_summary(Visit visit) {{{} }}\n",
             visits);
}

std::string emit_derivative(const Analysis& analysis, const Derivative& derivative) {
  std::vector<Expr> roots{analysis.variant.score(), derivative.by_score};
  for (const LoadDerivative& load : derivative.by_loads) {
    roots.push_back(load.factor);
    const std::vector<Expr>& indices = node_of(load.load).operands;
    roots.insert(roots.end(), indices.begin(), indices.end());
  }
  const Statements code = emit_statements(analysis, roots);
  std::string loads;
  std::span<const std::string> rest = std::span(code.values).subspan(2);
  for (const LoadDerivative& load : derivative.by_loads) {
    const std::size_t rank = node_of(load.load).operands.size();
    loads += fmt::format("{}{{{}, {}, {}}}", loads.empty() ? "" : ", ", load.input,
                         emit_gradient_offset(analysis, load.load, rest.subspan(1, rank)), rest[0]);
    rest = rest.subspan(1 + rank);
  }
  return fmt::format(
             "  static constexpr bool kUnitSlope = {};\n"
             "  static constexpr int kNumLoads = {};\n",
             same(derivative.by_score, Expr(1.0)), derivative.by_loads.size()) +
         function(
             "Differential<kNumLoads> differentiate(const Context& at, float score, int q, int kv)",
             code.text, fmt::format("{{{}, {}, {{{}}}}}", code.values[0], code.values[1], loads));
}

}  // namespace

std::string emit_variant(const Analysis& analysis, bool with_derivative, bool keys_outer) {
  static_assert(kMaxSummaries <= fj::kMaxSummaries);
  std::string text;
  for (std::size_t i = 0; i < analysis.tiles.summaries.size(); ++i)
    text += emit_summary(analysis, i);
  text += fmt::format(
      "struct Variant {{\n"
      "  static constexpr bool kHasMask = {};\n"
      "  static constexpr bool kHasResidual = {};\n"
      "  static constexpr bool kHasScore = {};\n"
      "  static constexpr bool kBulkyScore = {};\n",
      analysis.has_mask(), analysis.has_residual(), analysis.has_score_function(),
      is_bulky(analysis.variant.score()));
  text += emit_band(analysis);
  text += emit_residual(analysis, keys_outer);
  text += emit_verdict(analysis);
  text += function_of(analysis, "float score(const Context& at, float score, int q, int kv)",
                      analysis.variant.score());
  if (with_derivative) text += emit_derivative(analysis, analysis.derivative.value());
  return text + "};\n";
}

}  // namespace flashjit::detail
