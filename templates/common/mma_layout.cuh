// The trait that says how a product's result lies in registers, for `mma.sync` and `wgmma` alike.
// A family names the header of its own; the rest of common/ knows a fragment only through it.
#pragma once

#include "common/arithmetic.cuh"

namespace fj {

FJ_DEVICE int warp_in_group() { return thread_index() / kWarpThreads % 4; }

// A warp holds 16 rows. In each group of 8 columns a lane holds two neighbours in row lane / 4, and
// then the same two 8 rows further down.
struct Layout {
  static constexpr int kRows = 2;        // of a thread
  static constexpr int kLanesInRow = 4;  // neighbours, which share a row's columns

  // Element i's row among the thread's, its place among those of that row, and back.
  static constexpr int row_of(int i) { return i / 2 % 2; }
  static constexpr int place_of(int i) { return i / 4 * 2 + i % 2; }
  static constexpr int element_at(int row, int place) {
    return place / 2 * 4 + row * 2 + place % 2;
  }

  // Counted from the thread's first row and column.
  static constexpr int row_at(int row) { return 8 * row; }
  static constexpr int column_at(int place) { return place / 2 * 8 + place % 2; }
  // In whichever lane has it.
  static constexpr int place_of_column(u32 column) { return column / 8 * 2 + column % 2; }
  static constexpr u32 places_before(u32 column) { return (column + 7) / 8 + (column + 6) / 8; }

  // Within the 64 rows of a warpgroup.
  FJ_DEVICE static int first_row() { return warp_in_group() * 16 + lane_index() / 4; }
  FJ_DEVICE static int first_column(int lane = lane_index()) { return lane % 4 * 2; }
};

}  // namespace fj
