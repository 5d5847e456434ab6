// Sums of a warp's values over its columns and diagonals. The whole warp calls.
#pragma once

#include "common/fragment.cuh"

namespace fj {

// Adds `N` values over the lanes that have the same columns. Each round halves what a lane keeps.
template <int N, int Bit = Layout::kLanesInRow>
struct ColumnSums {
  static constexpr int kHalf = (N + 1) / 2;
  using Rest = ColumnSums<kHalf, 2 * Bit>;

  // Calls visit(number, sum) for the lane's share. Beyond N the sums are 0.
  FJ_DEVICE static void run(const float* values, auto visit, int first = 0) {
    if constexpr (Bit == kWarpThreads) {
      FJ_UNROLL
      for (int i = 0; i < N; ++i) visit(first + i, values[i]);
    } else {
      const bool is_upper = (lane_index() & Bit) != 0;
      float kept[kHalf];
      FJ_UNROLL
      for (int i = 0; i < kHalf; ++i) {
        const float upper = i + kHalf < N ? values[i + kHalf] : 0;
        kept[i] = (is_upper ? upper : values[i]) + shuffle_xor(is_upper ? values[i] : upper, Bit);
      }
      Rest::run(kept, visit, first + (is_upper ? kHalf : 0));
    }
  }
};

// A diagonal has the second row's place, or the first's two places earlier.
constexpr int diagonal_slot(int row, int place) { return place + 2 - 2 * row; }

// Calls visit(column - row, sum) for the lane's share of the diagonals of `Places` places. Each row
// is shifted by its number, which makes columns of them.
template <int Places>
FJ_DEVICE void sum_diagonals(const float* slots, auto visit) {
  constexpr int kSlots = Places + 2;
  const int lane = lane_index();
  float shifted[kSlots + 2];
  FJ_UNROLL
  for (int odd = 0; odd < 2; ++odd) {
    const int shift = lane / Layout::kLanesInRow + odd;
    const int source = lane / 4 * 4 + (lane + shift / 2) % 4;
    const bool is_from_next_group = lane % 4 < shift / 2;
    const auto own = [&](int slot) {
      return slot < 0 || slot >= kSlots ? 0 : shift % 2 == 0 ? slots[slot] : slots[slot + 1];
    };
    FJ_UNROLL
    for (int slot = 0; slot < kSlots + 2; slot += 2) {
      shifted[slot + odd] = shuffle(is_from_next_group ? own(slot) : own(slot - 2), source);
    }
  }
  ColumnSums<kSlots + 2>::run(shifted, [&](u32 place, float sum) {
    visit(Layout::first_column() + Layout::column_at(place) - 16, sum);
  });
}

}  // namespace fj
