// Finds a sequence's rows and positions, for packed and plain batches and for segments of either.
#pragma once

#include "common/arithmetic.cuh"
#include "common/cache_index.cuh"
#include "common/expression.cuh"
#include "common/parameters.cuh"
#include "ptx/warp.cuh"

namespace fj {

// The part of one sequence's queries or keys that this call holds.
struct Segment {
  int row;  // the first, in memory
  int rows;
  int position;  // of the first row within the whole sequence
  int slot;      // of the first tile
  int whole_length;
  int whole_start;
  int lead = 0;  // what the first tile lacks

  static constexpr bool kHasLead = Config::kAlignsQueries || Config::kShortFirstTile;

  FJ_DEVICE Interval positions() const { return {position, position + rows - 1}; }
  // Keeps only these of its rows, at the same positions.
  FJ_DEVICE void cut_to(Interval kept) {
    row += kept.min;
    position += kept.min;
    rows = kept.size();
  }
  // The rows before a tile, and the tile that holds a position.
  FJ_DEVICE int rows_before(int tile_rows, int tile) const {
    return kHasLead ? greatest(tile * tile_rows - lead, 0) : tile * tile_rows;
  }
  FJ_DEVICE int tile_of(int tile_rows, int at) const {
    return (at - position + (kHasLead ? lead : 0)) / tile_rows;
  }
  // Those that tiles [first, last] hold.
  FJ_DEVICE Interval positions(int tile_rows, int first, int last) const {
    return {position + rows_before(tile_rows, first),
            position + least(rows_before(tile_rows, last + 1), rows) - 1};
  }
};

// Packed sequences count from -1 to `batch` here, to take in the padding at both ends. Clamping
// keeps every access in bounds whatever cu_seqlens holds.
FJ_DEVICE int first_token(const Side& side, int sequence, int batch) {
  if (sequence < 0) return 0;
  if (sequence > batch) return side.total;
  return clamped(load_read_only(side.cu_seqlens + sequence), 0, side.total);
}

FJ_DEVICE int row_of_token(const Side& side, int token) {
  return clamped(token - side.start, 0, side.rows);
}

FJ_DEVICE Segment segment_of(const Side& side, int tile_rows, int sequence, int batch) {
  if constexpr (!Config::kPacked) return {0, side.rows, side.start, 0, side.total, 0};
  const int start = first_token(side, sequence, batch);
  const int end = greatest(start, first_token(side, sequence + 1, batch));
  const int row = row_of_token(side, start);
  return {row,
          row_of_token(side, end) - row,
          greatest(side.start - start, 0),
          row / tile_rows + sequence + 1,
          end - start,
          start};
}

// The packed sequence that a slot belongs to, by a 32-way search. The whole warp calls.
FJ_DEVICE int sequence_of_slot(const Side& side, int tile_rows, int slot, int batch) {
  int first = -1;
  for (int count = batch + kPaddingSequences; count > 1;) {
    const int stride = (count + kWarpThreads - 1) / kWarpThreads;
    const int probe = first + lane_index() * stride;
    const int probe_row = row_of_token(side, first_token(side, probe, batch));
    const bool reached = probe <= batch && probe_row / tile_rows + probe + 1 <= slot;
    first += (count_bits(ballot(reached) | 1) - 1) * stride;
    count = stride;
  }
  return first;
}

struct PackedSlot {
  int sequence;
  int slot;  // -1: none
};

// Under a causal mask a tile of keys has as much work as there are tiles after it, its `level`.
// Gives the tile with this rank by falling level among all sequences, of which each lane takes one.
FJ_DEVICE PackedSlot longest_first(const Side& side, int tile_rows, int rank, int batch) {
  const int own = lane_index() - 1;
  const Segment segment = segment_of(side, tile_rows, least(own, batch), batch);
  const int tiles = own <= batch ? (segment.rows + tile_rows - 1) / tile_rows : 0;
  const auto count_from = [&](int level) { return warp_sum(greatest(tiles - level, 0)); };
  int level = 0;
  FJ_NO_UNROLL
  for (int bit = kMaxSortedSlots / 2; bit > 0; bit /= 2) {
    if (count_from(level + bit) > rank) level += bit;
  }
  const int place = rank - count_from(level + 1);
  const int ahead = count_bits(ballot(tiles > level) & ((1U << lane_index()) - 1));
  const u32 chosen = ballot(tiles > level && ahead == place);
  if (chosen == 0) return {-1, -1};
  const int slot = segment.slot + tiles - 1 - level;
  return {lowest_bit(chosen) - 1, shuffle(slot, lowest_bit(chosen))};
}

FJ_DEVICE int tile_queries(const Walk& walk) {
  if (Config::kDecode) return walk.splitting.tile_queries.value();
  if (Config::kStacksHeads) return Config::kTileQueries >> lowest_bit(walk.order.heads_per_item);
  return Config::kPacksHeads ? 1 : Config::kTileQueries;
}

// Where a tile's row lies in its item. Stacked heads each have an equal run of the rows.
struct ItemRow {
  int position;
  int head = 0;

  FJ_DEVICE ItemRow(const Walk& walk, int tile_row) : position(tile_row) {
    if (!Config::kStacksHeads) return;
    position = tile_row & (tile_queries(walk) - 1);
    head = tile_row >> lowest_bit(tile_queries(walk));
  }
};

struct Sequence {
  int index;
  Segment q;
  Segment kv;

  FJ_DEVICE static Sequence at(const Walk& walk, int index) {
    const Problem& problem = walk.problem;
    Sequence sequence{index, segment_of(problem.q, tile_queries(walk), index, problem.batch), {}};
    // A tile of queries must not straddle two rows of the lists.
    if (Config::kAlignsQueries) sequence.q.lead = sequence.q.row % Config::kTileQueries;
    if (Config::kShortFirstTile)
      sequence.q.lead = short_tile_lead(sequence.q.rows, Config::kTileQueries);
    if (!Config::kDecode) {
      sequence.kv = segment_of(problem.kv, Config::kTileKeys, index, problem.batch);
    } else if (!sequence.is_padding(problem)) {
      const Interval rows = cached_rows(walk.cache, index);
      sequence.kv = {rows.min, rows.size(), 0, 0, rows.size(), 0};
    }
    return sequence;
  }

  FJ_DEVICE bool is_padding(const Problem& problem) const {
    return Config::kPacked && (index < 0 || index >= problem.batch);
  }
  // Its place along the batch axis of the tensors.
  FJ_DEVICE int batch_entry() const { return Config::kPacked ? 0 : index; }

  FJ_DEVICE Context context(const Problem& problem, const Bindings& bindings, int head) const {
    return {bindings,
            greatest(index, 0) + problem.batch_offset,
            head + problem.head_offset,
            q.whole_length,
            kv.whole_length,
            q.whole_start,
            kv.whole_start};
  }
};

}  // namespace fj
