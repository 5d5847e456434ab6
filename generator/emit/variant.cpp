#include <algorithm>
#include <array>
#include <limits>
#include <ranges>

#include <fmt/format.h>
#include <fmt/ranges.h>

#include "generator/analysis/cost.hpp"
#include "generator/analysis/documents.hpp"
#include "generator/analysis/planes.hpp"
#include "generator/analysis/ranges.hpp"
#include "generator/analysis/verdict.hpp"
#include "generator/emit/expression.hpp"
#include "generator/emit/kernel.hpp"
#include "generator/expr/node.hpp"
#include "templates/common/parameters.cuh"

namespace flashjit::detail {
namespace {

std::string function_of(const Analysis& analysis, std::string_view signature, const Expr& value) {
  const Statements code = emit_statements(analysis, std::array{value});
  return emit_function(signature, code.text, code.values[0]);
}

std::string emit_summary(const Analysis& analysis, std::size_t index) {
  const Summary& summary = analysis.tiles.summaries[index];
  if (along_both(summary.axis)) return "";
  return fmt::format(
      "struct Summary{0} {{\n"
      "  using Type = {1};\n"
      "  static constexpr int kIndex = {0};\n"
      "  static constexpr bool kAlongQ = {2}, kPerBatch = {3}, kPerHead = {4};\n"
      "{5}}};\n\n",
      index, holding_type(summary.value), along_q(summary.axis), summary.per_batch,
      summary.per_head,
      function_of(analysis, "Type value(const Context& at, int q, int kv)", summary.value));
}

std::string emit_band(const Analysis& analysis, const Band& band) {
  const Statements code =
      emit_statements(analysis, std::array{band.q_min, band.q_max, band.kv_min, band.kv_max,
                                           band.diagonal_min, band.diagonal_max});
  std::string limits;
  for (std::size_t i = 0; i < code.values.size(); i += 2) {
    limits += fmt::format("{}{{int({}), int({})}}", i == 0 ? "" : ", ", code.values[i],
                          code.values[i + 1]);
  }
  return emit_function("Band band(const Context& at)", code.text, "{" + limits + "}");
}

/// The first few costly parts of the residual that vary along a step's columns but not down its
/// rows.
std::vector<Expr> column_values(const Expr& residual, Axis column, std::size_t most) {
  constexpr int kCostOfSharing = 3;
  const Axes axes({&residual, 1});
  const std::vector<Expr> order = topological_order({&residual, 1});
  ExprSet needed{residual};
  std::vector<Expr> values;
  for (const Expr& term : std::views::reverse(order)) {
    if (!needed.contains(term)) continue;
    if (axes(term) == column && values.size() < most && cost_of(term) > kCostOfSharing) {
      values.push_back(term);
    } else {
      for (const Expr& operand : node_of(term).operands) needed.insert(operand);
    }
  }
  return values;
}

/// In two parts, so that the rows of a step can share what the mask finds for a column.
std::string emit_residual(const Analysis& analysis, bool keys_outer, std::size_t most_shared) {
  const std::vector<Expr> shared =
      column_values(analysis.tiles.residual, keys_outer ? Axis::query : Axis::key, most_shared);
  const Statements reading = emit_statements(analysis, shared, {}, Rounding::exact);
  std::string members;
  std::string mapped;
  for (std::size_t i = 0; i < shared.size(); ++i) {
    members += fmt::format("    {} value_{};\n", holding_type(shared[i]), i);
    mapped += fmt::format("{}change(value_{})", i == 0 ? "" : ", ", i);
  }
  const Statements code = emit_statements(analysis, std::array{analysis.tiles.residual}, shared);
  return fmt::format(
             "  struct ColumnReads {{\n{}"
             "    template <class Change>\n"
             "    FJ_DEVICE ColumnReads map(Change change) const {{ return {{{}}}; }}\n"
             "  }};\n",
             members, mapped) +
         emit_function(fmt::format("ColumnReads read_column(const Context& at, int {})",
                                   keys_outer ? "q" : "kv"),
                       reading.text, fmt::format("{{{}}}", fmt::join(reading.values, ", "))) +
         emit_function("bool visible(const Context& at, int q, int kv, const ColumnReads& reads)",
                       code.text, code.values[0]);
}

/// A pass for a dense tensor's bounds would cost as much as evaluating the mask, so it gets none.
std::string emit_widest_bounds(const Analysis& analysis, const Expr& value) {
  const Range range = Ranges()(value);
  const Expr nan = std::numeric_limits<float>::quiet_NaN();
  const Statements ends = emit_statements(
      analysis,
      is_real(value.type()) ? std::array{nan, nan} : std::array{Expr(range.min), Expr(range.max)});
  return fmt::format("Bounds<{}>{{{}}}", holding_type(value), fmt::join(ends.values, ", "));
}

std::string emit_verdict(const Analysis& analysis) {
  const TileAnalysis& tiles = analysis.tiles;
  std::string lookups;
  std::string visits;
  for (std::size_t i = 0; i < tiles.summaries.size(); ++i) {
    const bool is_dense = along_both(tiles.summaries[i].axis);
    lookups += fmt::format("const auto summary_{} = {};\n", i,
                           is_dense ? emit_widest_bounds(analysis, tiles.summaries[i].value)
                                    : fmt::format("bounds(Summary{}{{}})", i));
    if (!is_dense) visits += fmt::format(" visit(Summary{}{{}});", i);
  }
  const Statements code =
      emit_statements(analysis, std::array{tiles.maybe_visible, tiles.all_visible});
  return "  template <class Lookup>\n" +
         emit_function(
             "Verdict verdict(const Context& at, int q_first, int q_last, int kv_first,\n"
             "                                   int kv_last, Lookup bounds)",
             lookups + code.text, fmt::format("{{{}, {}}}", code.values[0], code.values[1])) +
         fmt::format(
             "  template <class Visit>\n"
             "  FJ_DEVICE static void for_each_summary(Visit visit) {{{} }}\n",
             visits);
}

std::string emit_document_ids(const Analysis& analysis) {
  const std::optional<DocumentIds> found = document_ids(analysis);
  const auto emit_id = [&](std::string_view declarator, const Expr& id) {
    const Statements code = emit_statements(analysis, std::array{id}, {}, Rounding::exact);
    return emit_function(fmt::format("{} {}", holding_type(id), declarator), code.text,
                         code.values[0]);
  };
  const DocumentIds ids = found.value_or(DocumentIds{});
  return fmt::format("  static constexpr bool kHasDocuments = {};\n", found.has_value()) +
         emit_id("query_id(const Context& at, int q)", ids.of_query) +
         emit_id("key_id(const Context& at, int kv)", ids.of_key);
}

/// The summaries, and the start of `struct Variant`.
std::string open_variant(const Analysis& analysis) {
  static_assert(kMaxSummaries <= fj::kMaxSummaries);
  std::string text;
  for (std::size_t i = 0; i < analysis.tiles.summaries.size(); ++i)
    text += emit_summary(analysis, i);
  return text +
         fmt::format("struct Variant {{\n  static constexpr bool kOnlySkips = {};\n",
                     analysis.tiles.only_skips) +
         emit_verdict(analysis);
}

}  // namespace

std::string emit_mask(const Analysis& analysis) {
  constexpr std::size_t kMostShared = 16;
  constexpr int kMostUnrolledMask = 1024;  // most of which is found once for each token
  return open_variant(analysis) +
         fmt::format("  static constexpr bool kBulkyMask = {};\n",
                     cost_of(analysis.tiles.residual) > kMostUnrolledMask) +
         emit_band(analysis, band_of_planes(analysis)) + emit_document_ids(analysis) +
         emit_residual(analysis, /*keys_outer=*/true, kMostShared) + "};\n";
}

std::string emit_variant(const Analysis& analysis, const KernelSpec& kernel, bool stages_tile) {
  constexpr std::size_t kMostShared = 3;  // each takes registers in a loop that has few
  std::string text = open_variant(analysis);
  text += fmt::format(
      "  static constexpr bool kHasMask = {};\n"
      "  static constexpr bool kHasResidual = {};\n"
      "  static constexpr bool kFollowsDocuments = {};\n"
      "  static constexpr bool kBulkyMask = {};\n"
      "  static constexpr bool kHasScore = {};\n",
      analysis.has_mask(), analysis.has_residual() && !analysis.tiles.only_skips,
      follows_documents(analysis) && !kernel.packs_heads(),
      cost_of(analysis.tiles.residual) > kMostCheapCost, analysis.has_score_function());
  text += emit_band(analysis, analysis.tiles.band);
  text += emit_residual(analysis, kernel.keys_outer(), kMostShared);
  return text + emit_score(analysis, kernel, stages_tile) + "};\n";
}

}  // namespace flashjit::detail
