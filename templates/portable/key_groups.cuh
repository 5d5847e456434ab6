// In decoding with few rows the warps share each step's keys, and each has a partial result. At an
// item's end the first of those with the same rows merges the others'.
#pragma once

#include "common/epilogue.cuh"
#include "portable/warps.cuh"

namespace fj {

// A warp's partial result on its way through shared memory.
template <int N>
struct Partial {
  Floats4 sums[N / 4][kWarpThreads];
  Floats4 rows[2][kWarpThreads / 4];  // the log-sum-exp, and what normalises the sums

  FJ_DEVICE void write(const float (&out)[N], const MergedRows& own) {
    FJ_UNROLL
    for (int i = 0; i < N; i += 4) {
      sums[i / 4][lane_index()] = {out[i], out[i + 1], out[i + 2], out[i + 3]};
    }
    FJ_UNROLL
    for (int r = 0; r < Layout::kRows; ++r) {
      const Merged& row = own.rows[r];
      if (lane_index() % 4 != 0) continue;
      rows[r][lane_index() / 4] = {row.lse.rounded, row.lse.residual, row.weight_a};
    }
  }

  FJ_DEVICE void merge_into(float (&out)[N], MergedRows& own) const {
    Merged both[2];
    FJ_UNROLL
    for (int r = 0; r < Layout::kRows; ++r) {
      const Floats4 other = rows[r][lane_index() / 4];
      both[r] = merge(own.rows[r].lse, {other.at[0], other.at[1]});
      both[r].weight_a *= own.rows[r].weight_a;
      both[r].weight_b *= other.at[2];
      own.rows[r] = {both[r].lse, 1, 0};
    }
    FJ_UNROLL
    for (int four = 0; four < N / 4; ++four) {
      const Floats4 part = sums[four][lane_index()];
      FJ_UNROLL
      for (int i = 0; i < 4; ++i) {
        const Merged& row = both[Layout::row_of(i)];
        out[4 * four + i] = out[4 * four + i] * row.weight_a + part.at[i] * row.weight_b;
      }
    }
  }
};

// The whole block calls. `scratch` is the last step's buffer; as many groups go at once as it
// holds.
template <int N, class Scratch>
FJ_DEVICE MergedRows merge_key_groups(float (&out)[N], const Softmax& softmax, Scratch& scratch) {
  constexpr int kGroups = Config::kScoreGroups;
  using Partials = Partial<N>[Config::kWarps / kGroups];
  constexpr int kAtOnce = sizeof(Scratch) / sizeof(Partials);
  static_assert(kAtOnce > 0);
  Partials* const partials = reinterpret_cast<Partials*>(&scratch);
  const int group = score_group();
  const u32 member = warp_index() / (kRowGroups * kGroups) * kRowGroups + warp_index() % kRowGroups;
  MergedRows own{{softmax.result(0), softmax.result(1)}};
  FJ_NO_UNROLL
  for (int first = 1; first < kGroups; first += kAtOnce) {
    const int count = least(kAtOnce, kGroups - first);
    sync_block();
    if (group >= first && group < first + count) partials[group - first][member].write(out, own);
    sync_block();
    FJ_NO_UNROLL
    for (int i = 0; group == 0 && i < count; ++i) partials[i][member].merge_into(out, own);
  }
  return own;
}

}  // namespace fj
