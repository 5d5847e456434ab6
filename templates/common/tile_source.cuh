// Which tiles a work item visits. A source offers an interval of entries for the item's head:
//   entries()         that interval, which the walk takes from the last one down
//   tile_at(entry)    the tile of columns that an entry stands for
//   classify(entry)   its step's flags, or kEmpty; for a single lane
//   promising_groups  which groups of 32 entries may hold one that is not empty; for the warp
#pragma once

#include "common/step.cuh"
#include "common/summary.cuh"

namespace fj {

// In shared memory, because the walk has few registers.
struct Draft {
  Step step;  // what the steps of the current item and head have in common
  Sequence sequence;
  int split;
};

// Every tile that the mask's band touches.
class BandTiles {
 protected:
  static constexpr u32 kEmpty = ~0U;

  FJ_DEVICE BandTiles(const Walk& walk, const Bindings& bindings, Draft& draft)
      : walk_(walk), bindings_(bindings), item_(draft), draft_(draft.step) {}

  FJ_DEVICE Interval entries() const { return tiles_seen_by(draft_.row_tile); }
  FJ_DEVICE static int tile_at(int entry) { return entry; }

  FJ_DEVICE u32 classify(int tile) const {
    // Rows that are never stored need no mask, unless they are keys and so add to dQ.
    const int height = Config::kKeysOuter ? kTileRows : draft_.stored_rows;
    const int left = column_side().position + tile * kTileColumns;
    const bool is_whole = draft_.limits.covers(
        {draft_.rows.position, draft_.rows.position + height - 1}, {left, left + kTileColumns - 1});
    const bool follows = Config::kOrderedDq && tiles_seen_by(draft_.row_tile - 1).contains(tile);
    return (is_whole ? 0 : Step::kCutByBand) | (follows ? Step::kFollows : 0);
  }

  // Bit i is for the ith group from the last one down.
  FJ_DEVICE static u32 promising_groups(Interval tiles) {
    return ballot(tiles.max - lane_index() * kWarpThreads >= tiles.min);
  }

  FJ_DEVICE static const Segment& row_side(const Sequence& sequence) {
    return Config::kKeysOuter ? sequence.kv : sequence.q;
  }
  FJ_DEVICE const Segment& row_side() const { return row_side(item_.sequence); }
  FJ_DEVICE const Segment& column_side() const {
    return Config::kKeysOuter ? item_.sequence.q : item_.sequence.kv;
  }
  FJ_DEVICE int tile_rows() const { return Config::kKeysOuter ? kTileRows : tile_queries(walk_); }
  FJ_DEVICE Interval row_positions(int tile) const {
    return row_side().positions(tile_rows(), tile, tile);
  }

  const Walk& walk_;
  const Bindings& bindings_;
  Draft& item_;
  Step& draft_;

 private:
  FJ_DEVICE Interval tiles_seen_by(int row_tile) const {
    const Interval seen = draft_.limits.seen_by_any(row_positions(row_tile));
    if (seen.empty()) return {0, -1};
    const int origin = column_side().position;
    return {(seen.min - origin) / kTileColumns, (seen.max - origin) / kTileColumns};
  }
};

// Those of the band in which the bounds on the rest of the mask may leave something visible.
class ClassifiedTiles : protected BandTiles {
 protected:
  FJ_DEVICE ClassifiedTiles(const Walk& walk, const Bindings& bindings, Draft& draft)
      : BandTiles(walk, bindings, draft) {}

  FJ_DEVICE u32 classify(int tile) const {
    const Verdict verdict = judge({tile, tile});
    if (!verdict.maybe_visible) return kEmpty;
    return BandTiles::classify(tile) | (verdict.all_visible ? 0 : Step::kCutByResidual);
  }

  FJ_DEVICE u32 promising_groups(Interval tiles) const {
    const int last = tiles.max - lane_index() * kWarpThreads;
    bool promising = last >= tiles.min;
    if (promising && tiles.max - tiles.min >= 2 * kWarpThreads) {
      promising = judge({greatest(last - kWarpThreads + 1, tiles.min), last}).maybe_visible;
    }
    return ballot(promising);
  }

 private:
  FJ_DEVICE Verdict judge(Interval tiles) const {
    const Sequence& sequence = item_.sequence;
    const Interval own{draft_.row_tile, draft_.row_tile};
    const Interval q_tiles = Config::kKeysOuter ? tiles : own;
    const Interval kv_tiles = Config::kKeysOuter ? own : tiles;
    const Interval q = sequence.q.positions(tile_queries(walk_), q_tiles.min, q_tiles.max);
    const Interval kv = sequence.kv.positions(Config::kTileKeys, kv_tiles.min, kv_tiles.max);
    return Variant::verdict(
        draft_.context(bindings_), q.min, q.max, kv.min, kv.max, [&]<class Summary>(Summary) {
          return SummaryCells<Summary>{walk_}.bounds(sequence, draft_.head, q_tiles, kv_tiles);
        });
  }
};

using TileSource = If<Variant::kHasResidual, ClassifiedTiles, BandTiles>;

}  // namespace fj
