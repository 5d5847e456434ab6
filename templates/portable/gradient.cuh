// What the backward kernels share: from a step's tiles to P and dS, and the results' stripes.
#pragma once

#include "common/score_gradient.cuh"
#include "portable/steps.cuh"
#include "portable/warps.cuh"

namespace fj {

// Q and dO, or K and V.
template <int Height>
struct TilePair {
  Tile<Height, Config::kHeadDim> head;
  Tile<Height, Config::kValueDim> value;

  FJ_DEVICE void fetch_queries(const BackwardParameters& p, const Step& step) {
    if (Config::kGathersKeys) {
      fetch(heads_as_rows(p.q), heads_as_rows(p.dout), step.batch_entry, step.rows.row,
            heads_of(p.walk, step));
    } else {
      fetch(p.q, p.dout, step.batch_entry, step.head, step.q());
    }
  }
  FJ_DEVICE void fetch_keys(const BackwardParameters& p, const Step& step) {
    fetch(p.k, p.v, step.batch_entry, step.kv_head, step.kv());
  }

 private:
  FJ_DEVICE void fetch(const Rows& first, const Rows& second, int batch, int index, TileSide side) {
    head.fetch(first, batch, index, side);
    value.fetch(second, batch, index, side);
  }
};

// `statistics(m_tile)` is as ScoreGradient wants it. `prefetch()` runs after the first product,
// which then hides the arithmetic of its addresses. `deliver(m_tile, terms)` takes the inputs'
// gradients.
template <class Statistics, class Prefetch>
FJ_DEVICE void find_score_gradient(ScoreOperand& weights, ScoreOperand& ds,
                                   const BackwardParameters& p, const Bindings& bindings,
                                   const Step& step, const TilePair<kTileRows>& held,
                                   const auto& walked, Statistics statistics, Prefetch prefetch,
                                   auto deliver) {
  float s[kMTiles][kScores] = {};
  float dp[kMTiles][kScores] = {};
  multiply<Config::kHeadDim>(s, LeftRows(held.head, warp_row()),
                             RightRows(walked.head, warp_column()));
  if (Config::kStages > 1) prefetch();
  multiply<Config::kValueDim>(dp, LeftRows(held.value, warp_row()),
                              RightRows(walked.value, warp_column()));
  FJ_UNROLL
  for (int m_tile = 0; m_tile < kMTiles; ++m_tile) {
    ScoreGradient gradient(p, bindings, step, score_rows(m_tile, packed_heads(p.walk)),
                           statistics(m_tile));
    gradient.find_mask();
    gradient.shift_large_rows(s[m_tile], [] {});
    gradient.begin(s[m_tile]);
    const GradientTerms terms = gradient.finish(s[m_tile], dp[m_tile]);
    to_operand(weights[m_tile], s[m_tile]);
    to_operand(ds[m_tile], dp[m_tile]);
    deliver(m_tile, terms);
  }
}

// A warp's share of a result of `Height` rows and `Width` columns.
template <int Height, int Width, int RowGroups, int ColumnGroups>
struct Share {
  static constexpr int kShareMTiles = Height / 16 / RowGroups;
  static constexpr int kColumns = round_up(striped_width(Width, ColumnGroups), 16);

  FJ_DEVICE static bool exists() {
    return RowGroups * ColumnGroups == Config::kWarps || warp_index() < RowGroups * ColumnGroups;
  }
  FJ_DEVICE static u32 row() { return warp_index() % RowGroups * kShareMTiles * 16; }
  FJ_DEVICE static u32 column() { return warp_index() / RowGroups % ColumnGroups * kStripe; }
  FJ_DEVICE static ThreadRows rows(int m_tile, int packed_heads = 1) {
    return ThreadRows(row() + 16 * m_tile + lane_bits() / 4, packed_heads);
  }

  template <class Left, class TileType>
  FJ_DEVICE void add(const Left& left, const TileType& right) {
    multiply<TileType::kRows>(sums, left, RightColumns<TileType, ColumnGroups>(right, 0, column()));
  }

  // To the rows that the step's item holds. The sums start again from zero.
  FJ_DEVICE void store(const Rows& tensor, const Step& step, float factor, bool add,
                       int packed_heads = 1) {
    FJ_UNROLL
    for (int m_tile = 0; m_tile < kShareMTiles; ++m_tile) {
      Destination to = rows(m_tile, packed_heads).in(step);
      to.from_column = column();
      store_gradient<Width, ColumnGroups>(tensor, to, sums[m_tile], factor, add);
    }
    clear(sums);
  }

  float sums[kShareMTiles][kColumns / 2] = {};
};

}  // namespace fj
