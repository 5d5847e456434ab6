// What the kernels of every family are launched with. The host includes this file too.
#pragma once

#include "common/cache_index.cuh"
#include "common/divisor.cuh"
#include "common/fault.cuh"
#include "common/interval.cuh"
#include "common/splitting.cuh"

namespace fj {

// A side's tiles are numbered by slot. Packed sequence i starts at slot (first row / tile) + i, so
// nobody needs the lengths to know how many slots there are; some stay unused. The rows before the
// first sequence and after the last count as two more sequences, which see nothing.
constexpr int kPaddingSequences = 2;
// Packed sequences' tiles are sorted by their work only up to this many. Beyond it the last wave
// hardly counts, and what the mixed sequences read would not fit in L2.
constexpr int kMaxSortedSlots = 512;

// A work item is one slot of the outer side for one (batch, head), which may be a run of heads.
// Items are handed out a swizzle group of them at a time, longest first within it, so that what
// they reread stays in L2 and the last ones are short.
struct WorkOrder {
  u64* counter;  // null if each block has one item at most
  int num_items;
  int num_batch_heads;
  int first_batch_head;  // only where dS is stored does a launch take some and not all
  // What does not fill a swizzle group goes first: last, it would leave a ragged tail.
  Divisor first_swizzle_size;
  Divisor swizzle_size;
  Divisor last_swizzle_size;
  Divisor runs_per_entry;
  Divisor runs_per_kv_head;
  int heads_per_item;
  // Short items are drawn for so many heads at once, which then count as one (batch, head).
  int heads_per_draw;
  Divisor q_slots;
  Divisor kv_slots;
  bool sorts_sequences;  // packed ones, in the last swizzle group; see longest_first()
};

// Under a causal mask the first queries see the fewest keys, so a tile that is short of whole
// warpgroups had best be the first. This is how many rows it then lacks.
constexpr int short_tile_lead(int rows, int tile_rows) {
  constexpr int kGroupRows = 64;
  return (tile_rows - 1 - (rows + tile_rows - 1) % tile_rows) / kGroupRows * kGroupRows;
}

// What is known of a mask is kept for cells of so many queries and keys, whatever a kernel's tiles.
// Each side's cells are numbered by slot, as tiles are.
constexpr int kCellSize = 64;
constexpr int kCellsInGroup = 32;
constexpr int groups_in(int cells) { return (cells + kCellsInGroup - 1) / kCellsInGroup; }
constexpr int kMaxSummaries = 16;
constexpr int kSummaryCellBytes = 16;

// A cell's entry is the number of its bits. The first two sets of bits serve many cells.
constexpr u32 kEmptyCell = 0;
constexpr u32 kFullCell = 1;
constexpr u32 kSharedCells = 2;
constexpr u32 kUnstoredCell = ~0U;  // there was no room, so the kernels evaluate the mask

// Where documents start within a stretch of a sequence's rows, in no order. A greater count means
// that there are too many, or that the ids are not those of documents.
constexpr int kStretchRows = 256;
constexpr int stretches_in(int rows) { return (rows + kStretchRows - 1) / kStretchRows; }
constexpr int kMostStarts = 7;
struct DocumentStarts {
  unsigned short count;
  unsigned short rows[kMostStarts];
};
static_assert(sizeof(DocumentStarts) == kSummaryCellBytes);

// The table as the kernels see it that hold queries, or those that hold keys.
struct MaskView {
  unsigned char* groups;  // [plane][held cell][group of walked cells]: 0 if all are empty
  u64* bits;              // [entry][held row]; null if no such kernel runs
};

// The part of a mask that is no band, as the kernels of mask_kernels.cuh leave it. A plane serves
// the batch entries and heads that the mask does not tell apart.
struct MaskTable {
  int q_cells, kv_cells;
  int entries, heads;  // of the planes: the call's, or 1
  char* summaries;     // their bounds on each cell, one array after another
  int first_summary[kMaxSummaries + 1];
  u32* cells;  // [plane][q cell][kv cell]; null: there are only the summaries
  MaskView by_queries, by_keys;
  bool is_ignored;  // a residual that only skips: every tile must be visited
  // DocumentStarts [plane][stretch] come before the first summary.
  bool has_documents;
  bool omits_documents;  // a plane whose documents are followed gets no cells
};

// For building it.
struct MaskWork {
  struct Counters {
    u64 undecided, stored;
  };
  Counters* counters;  // which begin the `zero_bytes` that must be cleared, a multiple of 16
  i64 zero_bytes;
  u32* undecided;                    // the cells that bounds could not decide
  u32 capacity;                      // in sets of bits
  int entries, heads, warps_in_row;  // the warps that classify cells
};

// For each block of keys, the blocks of queries that list it, in rising order.
constexpr int kInvertingThreads = 1024;
constexpr int kKeyBlocksTogether = 32;
struct InverseLists {
  Interval* spans;  // [batch entry][group][slot of the keys' block], in that group's `rows`
  int* rows;        // twice the block's number, plus 1 if it is full
  int q_slots, kv_slots;
  int group_size;  // of `rows`
  int heads;       // with gathered queries: how many of each a step has
};
// Such a step has so many queries, and room for so many heads of each.
constexpr int kQueriesInStep = 4;
constexpr int kHeadsOfQuery = 16;

// For a forward kernel that gathers queries: the entries of a chunk of the lists, by block of keys.
// The chunk has some rows of some planes, each of which is a batch entry and a run of heads. A bin
// is a plane's slot of keys, and a work item some of its entries.
constexpr int kEntriesInItem = 32;
struct ListEntry {
  int number;  // within the chunk
  int row;     // of its query
};
struct SortedLists {
  struct alignas(8) Totals {
    int items, entries;
  };
  struct Rank {
    int bin;  // -1: the entry counts for nothing
    int in_bin;
  };
  struct Item {
    int bin, first, size;
  };

  int first_plane, planes, first_row;
  Divisor rows, width;
  Totals* totals;
  u64* counts;  // of each bin's entries
  int* starts;  // of each bin, in `entries`
  Rank* ranks;  // by an entry's number
  ListEntry* entries;
  Item* items;
  char* parts;  // by an entry's number; see entry_parts.cuh

  [[nodiscard]] constexpr int num_lists() const { return planes * rows.value(); }
  [[nodiscard]] constexpr int num_entries() const { return num_lists() * width.value(); }
};
// Of each head in a part: its sums, and four numbers.
constexpr int part_row_bytes(int value_dim) { return ((value_dim + 15) / 16 * 16 + 4) * 4; }

// What the scheduler warp needs.
struct Walk {
  Problem problem;
  WorkOrder order;
  MaskTable mask;
  Descales descales;
  CacheIndex cache;  // only in decoding
  FaultRecord* faults;
  InverseLists inverse;  // only for a kernel that holds keys
  Splitting splitting;   // only in decoding
  SortedLists sorted;
};

struct MaskCall {
  Walk walk;  // without an order
  MaskWork work;
};

// A backward call that is given no residuals has the forward kernel find them, but only if some
// log-sum-exp is large. `row` then counts to such a one, and may otherwise hold anything.
struct IfLarge {
  RowExtents extents;
  Rows lse;
  const u32* row;  // null: the kernel runs in any case
};

struct ForwardParameters {
  IfLarge only_if;
  Walk walk;
  Rows q, k, v, out, previous_out;
  LseRows lse, previous_lse;
  PerHead sinks;
  Rows max_score;
  // The results of decoding's splits. The batch axis counts their rows; see SplitNote.
  Rows parts;
  LseRows parts_lse;
};

// A warp's share of a tile of the score function's input, as it lies in shared memory: a row for
// each query. The padding spreads the rows over the banks.
struct StagedShape {
  int queries, keys, row_bytes;

  constexpr StagedShape(bool keys_outer, int columns, int element_bytes)
      : queries(keys_outer ? columns : 16),
        keys(keys_outer ? 16 : columns),
        row_bytes(keys * element_bytes +
                  (keys_outer ? element_bytes / 4 * 16 : greatest(8 * element_bytes, 16))) {}
  [[nodiscard]] constexpr int bytes() const { return queries * row_bytes; }
};

// In deterministic mode each element of an input's gradient is summed in this many integers.
constexpr int kFixedPointWords = 3;

struct InputGradient {
  float* values;
  u64* fixed_point;
  // No two scores share an element. `values` then has the input's own type.
  bool is_stored = false;
};

// The same tensor, for a tile whose rows are the heads of one query.
constexpr Rows heads_as_rows(const Rows& tensor) {
  return {tensor.data, tensor.batch_stride, tensor.head_stride, tensor.row_stride, tensor.type};
}

// Where several items share a KV head, each writes dk and dv to a run of batch entries of its own,
// or all add to the same. With gathered keys and exact sums, the integers of each follow it.
struct BackwardParameters {
  Walk walk;
  Rows q, k, v, dout, delta, dq, dk, dv;
  LseRows lse;
  // If given, dS' as [cell of keys][row][batch entry and head], with a run of rows for each cell of
  // queries. See hopper/stored_ds.cuh.
  Rows ds;
  bool add_dq;  // else overwritten; the fused form always adds
  bool add_dkv;
  bool dq_is_raw;      // see Move
  int* dq_semaphores;  // [batch][head][slot][warpgroup]: the key tile that may add next
  InputGradient dinputs[kMaxInputs];
};

// The row-wise kernels give this many neighbouring lanes to each row.
constexpr int kLanesPerRow = 8;
constexpr int kRowThreads = 256;

// In shared memory: each part's weight in each of a block's rows.
using MergeWeights = float[kRowThreads / kLanesPerRow][kMaxMergeParts];

struct Move {
  MoveCall call;
  int parts = 1;  // an fp32 source may be the sum of so many runs of batch entries
  // Raw sums lack `scale`, and of each eight columns they have the even ones first.
  bool is_raw_dq = false;
  float scale = 1;
};

// One launch for several moves, as each launch costs microseconds.
constexpr int kMaxMoves = 6;
struct MoveCalls {
  Move at[kMaxMoves];
  int count;
  u32 first_block[kMaxMoves + 1]{};
};

// Also clears the sums that the backward kernels add to; `zero_bytes` is a multiple of 16.
struct PrepareCall {
  DeltaCall deltas;
  void* zeros;
  i64 zero_bytes;
  // The kernels that may still run are this pass's, and write nothing that this one touches.
  bool overlaps_previous = false;
  FaultRecord* faults = nullptr;
  // For IfLarge, unless `large_row` is null. The residuals are set to 0.
  u32* large_row = nullptr;
  float large = 0;
  Rows residuals{};
};

struct SinkGradientCall {
  Problem problem;
  LseRows lse;
  Rows delta;
  PerHead sinks, dsinks;
  bool add;
};

// Copies one-byte elements whose rows are adjacent to a tensor whose columns are.
constexpr int kTransposeTile = 64;
struct TransposeCall {
  RowExtents extents;
  Rows source, target;
  i64 column_stride;
};

struct AppendCall {
  AppendPart k, v, q;
  int first_checking_block;
  CacheIndex cache;
  Side queries;
  int requests;
  Rotary rotary;
  FaultRecord* faults;
};

// Adds a gradient's fixed-point sums to its values, if it has any. If `rounded` is given, they go
// there.
struct GradientEndCall {
  InputGradient gradient;
  i64 num_elements;
  unsigned short* rounded;
  FloatType type;
};

}  // namespace fj
