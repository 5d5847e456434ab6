// In the split form, the kernel that holds keys may store dS. dQ then takes one product, where
// finding dS again would take two more.
//
// A cell has a row for each of 64 keys, with 64 queries in it. A lane stores its own numbers side
// by side, so the queries are out of order, and dQ's rows come out in that same order.
#pragma once

#include "hopper/tile.cuh"

namespace fj {

// The query at a place in a cell's row.
FJ_DEVICE int query_in_cell(int place) {
  return (place & 33) | (place >> 2 & 6) | (place << 2 & 24);
}

// Among those of the launch.
FJ_DEVICE int stored_head(const Walk& walk, const Step& step) {
  const int first = walk.order.first_batch_head * walk.order.heads_per_item;
  return step.batch_entry * walk.problem.heads + step.head - first;
}

// `cell` counts within the step's tile of keys.
FJ_DEVICE void store_ds(const HopperBackward& p, const Step& step, int cell, const u32* ds) {
  if (!Config::kPassesDs || p.ds.data == nullptr || step.columns.loaded <= 0) return;
  const int key_cell = step.row_tile * (Config::kTileKeys / kCellSize) + cell;
  const i64 first = key_cell * p.ds.batch_stride + stored_head(p.walk, step) * p.ds.head_stride;
  const u32 thread = opaque(thread_index()) % kGroupThreads;  // or it would keep a register
  const u32 row = step.column_slot * kCellSize + thread / kWarpThreads * 16 + thread / 4 % 8;
  Words4* const chunks = static_cast<Words4*>(p.ds.data) + first / 8 + (row * 8 + thread % 4);
  FJ_UNROLL
  for (int i = 0; i < 4; ++i) {
    const u32* words = ds + i % 2 * 8 + i / 2;
    chunks[Layout::row_at(i / 2) * 8 + i % 2 * 4] = {words[0], words[2], words[4], words[6]};
  }
}

}  // namespace fj
