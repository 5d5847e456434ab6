// What the two backward kernels share: from a step's tiles to P and dS, and the results' stripes.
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
    fetch(p.q, p.dout, step.batch_entry, step.head, step.q());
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

// `statistics(slab)` is as ScoreGradient wants it. `prefetch()` runs after the first product, which
// then hides the arithmetic of its addresses.
template <class Statistics, class Prefetch>
FJ_DEVICE void find_score_gradient(ScoreOperand& weights, ScoreOperand& ds,
                                   const BackwardParameters& p, const Bindings& bindings,
                                   const Step& step, const TilePair<kTileRows>& held,
                                   const TilePair<kTileColumns>& walked, Statistics statistics,
                                   Prefetch prefetch) {
  float s[kSlabs][kScores] = {};
  float dp[kSlabs][kScores] = {};
  multiply<Config::kHeadDim>(s, LeftRows(held.head, warp_row()),
                             RightRows(walked.head, warp_column()));
  if (Config::kStages > 1) prefetch();
  multiply<Config::kValueDim>(dp, LeftRows(held.value, warp_row()),
                              RightRows(walked.value, warp_column()));
  FJ_UNROLL
  for (int slab = 0; slab < kSlabs; ++slab) {
    ScoreGradient gradient(p, bindings, step, score_rows(slab), statistics(slab));
    gradient.shift_large_rows(s[slab], [] {});
    gradient.begin(s[slab]);
    gradient.finish(s[slab], dp[slab]);
    to_operand(weights[slab], s[slab]);
    to_operand(ds[slab], dp[slab]);
  }
}

// A warp's share of a result of `Height` rows and `Width` columns.
template <int Height, int Width, int RowGroups, int ColumnGroups>
struct Share {
  static constexpr int kShareSlabs = Height / 16 / RowGroups;
  static constexpr int kColumns = round_up(striped_width(Width, ColumnGroups), 16);

  FJ_DEVICE static bool exists() {
    return RowGroups * ColumnGroups == Config::kWarps || warp_index() < RowGroups * ColumnGroups;
  }
  FJ_DEVICE static u32 row() { return warp_index() % RowGroups * kShareSlabs * 16; }
  FJ_DEVICE static u32 column() { return warp_index() / RowGroups % ColumnGroups * kStripe; }
  FJ_DEVICE static ThreadRows rows(int slab) {
    return ThreadRows(row() + 16 * slab + lane_bits() / 4);
  }

  template <class Left, class TileType>
  FJ_DEVICE void add(const Left& left, const TileType& right) {
    multiply<TileType::kRows>(sums, left, RightColumns<TileType, ColumnGroups>(right, 0, column()));
  }

  // To the rows that the step's item holds. The sums start again from zero.
  FJ_DEVICE void store(const Rows& tensor, const Step& step, float factor, bool add) {
    FJ_UNROLL
    for (int slab = 0; slab < kShareSlabs; ++slab) {
      Destination to = rows(slab).in(step);
      to.from_column = column();
      store_gradient<Width, ColumnGroups>(tensor, to, sums[slab], factor, add);
    }
    clear(sums);
  }

  float sums[kShareSlabs][kColumns / 2] = {};
};

}  // namespace fj
