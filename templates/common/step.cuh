// A step is one tile of the score matrix. Its rows are the side that a work item holds (the keys if
// Config::kKeysOuter, else the queries) and its columns the side that the item walks. One warp
// alone decides the steps, and the others read them from shared memory.
#pragma once

#include "common/band.cuh"
#include "common/dropout.cuh"
#include "common/expression.cuh"
#include "ptx/warp.cuh"

namespace fj {

constexpr int kTileRows = Config::kKeysOuter ? Config::kTileKeys : Config::kTileQueries;
constexpr int kTileColumns = Config::kKeysOuter ? Config::kTileQueries : Config::kTileKeys;

// The band in a step's orientation, cut to the rows that are in memory.
struct Limits {
  Interval rows;
  Interval columns;
  Interval offsets;  // column - row

  // The columns that any of these rows may see.
  FJ_DEVICE Interval seen_by_any(Interval some_rows) const {
    const Interval live = some_rows & rows;
    if (live.empty()) return {0, -1};
    return columns & Interval{live.min + offsets.min, live.max + offsets.max};
  }
  FJ_DEVICE bool covers(Interval some_rows, Interval some_columns) const {
    return rows.min <= some_rows.min && some_rows.max <= rows.max &&
           greatest(columns.min, some_rows.max + offsets.min) <= some_columns.min &&
           some_columns.max <= least(columns.max, some_rows.min + offsets.max);
  }
};

struct TileSide {
  int row;  // the first, in memory
  int position;
  int loaded;  // the rows after these are past the sequence or the band, and read as zeros
};

struct alignas(16) Step {
  // An item has at least one step: if it sees nothing, one that loads nothing and hides all.
  static constexpr u32 kFirst = 1;
  static constexpr u32 kLast = 2;
  static constexpr u32 kEnd = 4;  // such an item, with no rows, after the block's last
  static constexpr u32 kCutByBand = 8;
  static constexpr u32 kCutByResidual = 16;  // which must be evaluated
  static constexpr u32 kCutByBits = 128;     // of the mask's table
  static constexpr u32 kEndsHead = 256;  // only where the inputs have gradients; kLast implies it
  static constexpr u32 kPartial = kCutByBand | kCutByResidual | kCutByBits;
  static constexpr u32 kFollows =
      32;  // the previous item of the (batch, head) has these columns too
  static constexpr u32 kHasLargeLse = 64;  // set by whoever loads the queries' statistics

  u32 flags;
  int batch_entry;
  int head;
  int kv_head;
  TileSide rows;
  TileSide columns;
  int stored_rows;
  int row_tile;     // within the segment
  int column_slot;  // with gathered keys: see GatheredKeys
  Limits limits;
  int global_batch, global_head, q_len, kv_len, q_start, kv_start;
  DropoutPattern dropout;
  int out_entry;  // the batch entry of the item's result, which may be a part of the whole
  // With gathered queries, the four words from here on hold their rows instead.
  // In stream-K: n for the first of item n - 1, and -n for the second. In decoding: 1 for a split.
  int part;
  float scale;  // with fp8: these two have the descales in them
  float value_scale;
  // In the mask's table: its first cell, and how many sixteens of that one's columns it leaves out.
  // With gathered keys, `cell` is the group of the item's list.
  u32 cell : 30, skipped_sixteens : 2;

  FJ_DEVICE bool ends_head() const { return (flags & (kEndsHead | kLast)) != 0; }
  FJ_DEVICE const TileSide& q() const { return Config::kKeysOuter ? columns : rows; }
  FJ_DEVICE const TileSide& kv() const { return Config::kKeysOuter ? rows : columns; }
  FJ_DEVICE Context context(const Bindings& bindings) const {
    return {bindings, global_batch, global_head, q_len, kv_len, q_start, kv_start};
  }
};

// The positions of a step's keys, if they are gathered; -1 for one that is hidden or missing.
struct GatheredKeys {
  int at[kTileColumns];

  // Whoever loads the keys tells the step where these lie, and if it knows that none is -1.
  FJ_DEVICE void attach(Step& step, bool is_whole = false) const {
    step.column_slot = 2 * static_cast<int>(at - reinterpret_cast<const int*>(&step)) + is_whole;
  }
  FJ_DEVICE static bool is_whole(const Step& step) { return (step.column_slot & 1) != 0; }
  FJ_DEVICE static const int* of(const Step& step) {
    return reinterpret_cast<const int*>(&step) + (step.column_slot >> 1);
  }
};

}  // namespace fj
