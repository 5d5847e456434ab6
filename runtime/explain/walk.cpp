#include "runtime/explain/walk.hpp"

#include <algorithm>
#include <bit>

#include "generator/analysis/planes.hpp"
#include "templates/common/block_lists.cuh"

namespace flashjit::detail {
namespace {

constexpr int kCell = fj::kCellSize;

BandLimits limits_of(const Band& band, const Tiling& tiling) {
  Analysis analysis = tiling.analysis;
  analysis.tiles = {.band = band, .summaries = {}};
  TileClassifier classifier(analysis);
  classifier.start(tiling.bound.values, tiling.sequence);
  return classifier.band();
}

std::int64_t area_of(const Box& box) {
  return std::int64_t{box.q_last - box.q_first + 1} * (box.kv_last - box.kv_first + 1);
}

}  // namespace

RowWalker::RowWalker(const Tiling& tiling, std::atomic<std::int64_t>* budget)
    : tiling_(tiling), budget_(budget) {
  const Analysis& analysis = tiling.analysis;
  const MaskBindings& bound = tiling.bound;
  if (!bound.unbound.empty()) {
    without_values_.emplace(analysis, bound.has_scalars ? &bound.values : nullptr);
    return;
  }
  band_ = limits_of(analysis.tiles.band, tiling);
  table_band_ = limits_of(band_of_planes(analysis), tiling);
  if (analysis.has_residual()) {
    residual_.emplace(analysis, bound.values, tiling.query, tiling.sequence);
  }
}

std::map<std::int64_t, Verdict> RowWalker::walk(std::int64_t row) {
  cells_.clear();
  const TileQuery& query = tiling_.query;
  const std::int64_t top = row * query.tile_q - tiling_.lead();
  Box tile{static_cast<int>(std::max<std::int64_t>(top, 0)),
           static_cast<int>(std::min(top + query.tile_q, query.seq_q) - 1)};
  std::map<std::int64_t, Verdict> computed;
  const auto visit_keys = [&](std::int64_t first, std::int64_t count, bool is_full_block) {
    for (std::int64_t kv = first; kv < std::min(first + count, query.seq_k); kv += query.tile_k) {
      tile.kv_first = static_cast<int>(kv);
      tile.kv_last = static_cast<int>(std::min(kv + query.tile_k, query.seq_k) - 1);
      const Verdict verdict = visit(tile, is_full_block);
      if (verdict == Verdict::empty) continue;
      Verdict& known = computed.try_emplace(kv / query.tile_k, verdict).first->second;
      known = std::min(known, verdict);
    }
  };
  const fj::BlockLists& lists = tiling_.problem.lists;
  if (lists.q_block == 0) {
    visit_keys(0, query.seq_k, false);
    return computed;
  }
  const int own_block = (tiling_.sequence.q_start + tile.q_first) / lists.q_block;
  const fj::ListRow list = fj::list_row(tiling_.problem, 0, 0, own_block, [](fj::Fault) {});
  for (int place = 0; place < list.size; ++place) {
    const auto [block, is_full] = list[place];
    if (block >= 0) visit_keys(std::int64_t{block} * lists.kv_block, lists.kv_block, is_full);
  }
  return computed;
}

Verdict RowWalker::visit(const Box& tile, bool is_full_block) {
  if (without_values_) {
    return is_full_block ? Verdict::full : without_values_->classify(tiling_.sequence, tile);
  }
  const Verdict by_band = band_.classify(tile);
  if (by_band == Verdict::empty) return by_band;
  const bool is_cut = residual_ && !is_full_block;
  const bool by_table = tiling_.has_table && budget_ != nullptr;
  Verdict by_residual = Verdict::full;
  if (is_cut) by_residual = by_table ? Verdict::partial : residual_->judge(tile);
  if (budget_ == nullptr || by_residual == Verdict::empty) return std::min(by_band, by_residual);

  const Findings found = by_residual == Verdict::full
                             ? Findings{Verdict::full, count_visible(tile, nullptr)}
                             : look_up(tile);
  if (by_table) by_residual = found.by_table;
  if (by_residual == Verdict::empty) return by_residual;
  ++work_.computed;
  work_.needed += found.visible_pairs > 0 ? 1 : 0;
  work_.computed_pairs += area_of(tile);
  work_.visible_pairs += found.visible_pairs;
  return std::min(by_band, by_residual);
}

RowWalker::Findings RowWalker::look_up(const Box& tile) {
  Verdict least = Verdict::full;
  Verdict greatest = Verdict::empty;
  std::int64_t pairs = 0;
  for (int q = tile.q_first / kCell * kCell; q <= tile.q_last; q += kCell) {
    for (int kv = tile.kv_first / kCell * kCell; kv <= tile.kv_last; kv += kCell) {
      const Residual::Cell& cell = cell_at(q, kv);
      least = std::min(least, cell.verdict);
      greatest = std::max(greatest, cell.verdict);
      if (cell.verdict == Verdict::empty) continue;
      pairs += count_visible({std::max(q, tile.q_first), std::min(q + kCell - 1, tile.q_last),
                              std::max(kv, tile.kv_first), std::min(kv + kCell - 1, tile.kv_last)},
                             cell.verdict == Verdict::partial ? &cell : nullptr);
    }
  }
  return {least == greatest ? least : Verdict::partial, pairs};
}

const Residual::Cell& RowWalker::cell_at(int q, int kv) {
  const auto [place, is_new] = cells_.try_emplace({q, kv});
  Residual::Cell& cell = place->second;
  const Box box{q, std::min(q + kCell, tiling_.sequence.q_len) - 1, kv,
                std::min(kv + kCell, tiling_.sequence.kv_len) - 1};
  if (!is_new || !residual_ || table_band_.classify(box) == Verdict::empty) return cell;
  cell.verdict = residual_->judge(box);
  if (cell.verdict == Verdict::partial && --*budget_ >= 0) cell = residual_->evaluate(box);
  return cell;
}

std::int64_t RowWalker::count_visible(const Box& box, const Residual::Cell* cell) const {
  if (cell == nullptr && band_.classify(box) == Verdict::full) return area_of(box);
  std::int64_t pairs = 0;
  for (int q = std::max(box.q_first, band_.q_min); q <= std::min(box.q_last, band_.q_max); ++q) {
    const int first = std::max({box.kv_first, band_.kv_min, q + band_.diagonal_min});
    const int count = std::min({box.kv_last, band_.kv_max, q + band_.diagonal_max}) - first + 1;
    if (count <= 0) continue;
    pairs += cell == nullptr
                 ? count
                 : std::popcount(cell->bits[q % kCell] >> (first % kCell) << (kCell - count));
  }
  return pairs;
}

}  // namespace flashjit::detail
