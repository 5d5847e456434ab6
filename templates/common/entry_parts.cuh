// Where the forward pass gathers queries, each entry of a list has a partial result in fp32. Its
// order in memory follows a warp's registers, so that the lanes' accesses are adjacent.
#pragma once

#include "common/epilogue.cuh"

namespace fj {

// The whole warp calls each function.
class EntryPart {
 public:
  static constexpr int kQuadsInRow = (Config::kValueDim + 15) / 16;
  using Sums = float[Layout::kRows * kQuadsInRow * 4];

  FJ_DEVICE EntryPart(const Walk& walk, int entry)
      : heads_(entry < 0 ? 0 : walk.order.heads_per_item),
        numbers_(reinterpret_cast<Floats4*>(
            walk.sorted.parts + i64{entry} * heads_ * part_row_bytes(Config::kValueDim))) {}

  FJ_DEVICE void store(const Sums& out, const PerRow<Merged>& results) const {
    FJ_UNROLL
    for (int r = 0; r < Layout::kRows; ++r) {
      if (head(r) >= heads_) continue;
      FJ_UNROLL
      for (int i = 0; i < kQuadsInRow; ++i) {
        const auto at = [&](int j) { return out[Layout::element_at(r, 4 * i + j)]; };
        quad(r, i) = {at(0), at(1), at(2), at(3)};
      }
      const Merged& row = results[r];
      if (lane_index() % Layout::kLanesInRow == 0)
        numbers_[head(r)] = {row.lse.rounded, row.lse.residual, row.weight_a};
    }
  }

  // `out` is normalised, before and after.
  FJ_DEVICE void merge_into(Sums& out, MergedRows& results) const {
    FJ_UNROLL
    for (int r = 0; r < Layout::kRows; ++r) {
      if (head(r) >= heads_) continue;
      const Floats4 numbers = numbers_[head(r)];
      Floats4 own[kQuadsInRow];
      FJ_UNROLL
      for (int i = 0; i < kQuadsInRow; ++i) own[i] = quad(r, i);
      const Merged both = merge(results.rows[r].lse, {numbers.at[0], numbers.at[1]});
      results.rows[r].lse = both.lse;
      FJ_UNROLL
      for (int i = 0; i < 4 * kQuadsInRow; ++i) {
        float& sum = out[Layout::element_at(r, i)];
        sum = sum * both.weight_a + own[i / 4].at[i % 4] * (both.weight_b * numbers.at[2]);
      }
    }
  }

  FJ_DEVICE static int head(int r) {
    return lane_index() / Layout::kLanesInRow + Layout::row_at(r);
  }

 private:
  FJ_DEVICE Floats4& quad(int r, int i) const {
    return numbers_[heads_ + (i * heads_ + head(r)) * Layout::kLanesInRow +
                    lane_index() % Layout::kLanesInRow];
  }

  const int heads_;
  Floats4* const numbers_;  // for each head, and then the sums
};

}  // namespace fj
