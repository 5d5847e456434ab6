#include "flashjit/explain.hpp"

#include <algorithm>

#include "generator/analysis/algebra.hpp"
#include "generator/analysis/interpreter.hpp"
#include "generator/expr/syntax.hpp"
#include "runtime/explain/mask_bindings.hpp"
#include "support/fail.hpp"
#include "support/within.hpp"

namespace flashjit {
namespace {

using detail::analyse_mask;
using detail::Analysis;
using detail::fail;
using detail::print_expression;
using detail::within;

constexpr std::int64_t kMaxTiles = std::int64_t{1} << 26;

/// Any `let` bindings of the limit stay in front.
std::string inequality(std::string_view subject, std::string_view relation, const Expr& limit) {
  std::string text = print_expression(limit);
  const std::size_t bindings = text.rfind("; ");
  return text.insert(bindings == std::string::npos ? 0 : bindings + 2,
                     fmt::format("{} {} ", subject, relation));
}

template <class Classify>
void fill(TileGrid& grid, const TileQuery& query, Classify classify) {
  const auto last = [](std::int64_t first, std::int64_t tile, std::int64_t length) {
    return static_cast<int>(std::min(first + tile, length) - 1);
  };
  grid.verdicts.reserve(static_cast<std::size_t>(grid.rows * grid.columns));
  for (std::int64_t q = 0; q < query.seq_q; q += query.tile_q) {
    for (std::int64_t kv = 0; kv < query.seq_k; kv += query.tile_k) {
      grid.verdicts.push_back(
          classify(detail::Box{static_cast<int>(q), last(q, query.tile_q, query.seq_q),
                               static_cast<int>(kv), last(kv, query.tile_k, query.seq_k)}));
    }
  }
}

}  // namespace

MaskExplanation explain_mask(const Variant& variant) {
  const detail::TileAnalysis tiles = analyse_mask(variant).tiles;
  MaskExplanation explanation;
  const auto describe = [&](std::string_view subject, const Expr& least, const Expr& greatest) {
    if (detail::integer_constant(least) != -detail::Band::kUnbounded) {
      explanation.band.push_back(inequality(subject, ">=", least));
    }
    if (detail::integer_constant(greatest) != detail::Band::kUnbounded) {
      explanation.band.push_back(inequality(subject, "<=", greatest));
    }
  };
  describe("q", tiles.band.q_min, tiles.band.q_max);
  describe("kv", tiles.band.kv_min, tiles.band.kv_max);
  describe("kv - q", tiles.band.diagonal_min, tiles.band.diagonal_max);
  explanation.residual = print_expression(tiles.residual);
  for (const detail::Summary& summary : tiles.summaries) {
    explanation.summaries.push_back(print_expression(summary.value));
  }
  return explanation;
}

std::string explain_derivative(const Variant& variant) {
  return print_expression(detail::analyse(variant, true, {}).derivative.value().by_score);
}

TileGrid classify_tiles(const Variant& variant, const TileQuery& query) {
  const detail::Sequence sequence{.batch = within("batch", query.batch, 0, fj::kMaxLength - 1),
                                  .head = within("head", query.head, 0, fj::kMaxHeads - 1),
                                  .q_len = within("seq_q", query.seq_q, 0, fj::kMaxLength),
                                  .kv_len = within("seq_k", query.seq_k, 0, fj::kMaxLength)};
  TileGrid grid;
  grid.rows = (query.seq_q + within("tile_q", query.tile_q, 1, fj::kMaxLength) - 1) / query.tile_q;
  grid.columns =
      (query.seq_k + within("tile_k", query.tile_k, 1, fj::kMaxLength) - 1) / query.tile_k;
  if (grid.rows * grid.columns > kMaxTiles) {
    fail("the grid has {} by {} tiles; expected at most {} in all: use larger tiles", grid.rows,
         grid.columns, kMaxTiles);
  }
  const Analysis analysis = analyse_mask(variant);
  const detail::MaskBindings bound(variant, analysis, query);
  grid.unbound = bound.unbound;
  if (grid.unbound.empty()) {
    detail::TileClassifier classifier(analysis);
    if (grid.rows * grid.columns > 0) classifier.start(bound.values, sequence);
    fill(grid, query, [&](const detail::Box& box) { return classifier.classify(box); });
  } else {
    detail::ConservativeClassifier classifier(analysis,
                                              bound.has_scalars ? &bound.values : nullptr);
    fill(grid, query, [&](const detail::Box& box) { return classifier.classify(sequence, box); });
  }
  return grid;
}

}  // namespace flashjit
