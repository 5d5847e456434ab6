// What the kernels of every family are launched with. The host includes this file too.
#pragma once

#include "common/divisor.cuh"
#include "common/fault.cuh"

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
  // What does not fill a swizzle group goes first: last, it would leave a ragged tail.
  Divisor first_swizzle_size;
  Divisor swizzle_size;
  Divisor last_swizzle_size;
  Divisor runs_per_entry;
  Divisor runs_per_kv_head;
  int heads_per_item;
  Divisor q_slots;
  Divisor kv_slots;
  // In decoding an item's rows are this many queries, each for all its heads, and `splits` items
  // share the keys.
  int tile_queries;
  Divisor splits;
  bool sorts_sequences;  // packed ones, in the last swizzle group; see longest_first()
};

constexpr int kMaxSummaries = 32;
constexpr int kSummaryCellBytes = 16;

// The bounds on each tile of what the mask reads from its inputs, one array after another.
struct SummaryTable {
  char* cells;
  int first_cell[kMaxSummaries + 1];
};

// What the scheduler warp needs.
struct Walk {
  Problem problem;
  WorkOrder order;
  SummaryTable summaries;
  Descales descales;
  CacheIndex cache;  // only in decoding
  FaultRecord* faults;
};

// A backward call that is given no residuals has the forward kernel find them, but only if some
// log-sum-exp is large. `row` then counts to such a one, and may otherwise hold anything.
struct IfLarge {
  RowExtents extents;
  Rows lse;
  const u32* row;  // null: the kernel runs in any case
};

// In decoding, split s writes to batch entries from s * (entries in q) on.
struct ForwardParameters {
  IfLarge only_if;
  Walk walk;
  Rows q, k, v, out, previous_out;
  LseRows lse, previous_lse;
  PerHead sinks;
};

// In deterministic mode each element of an input's gradient is summed in this many integers.
constexpr int kFixedPointWords = 3;

struct InputGradient {
  float* values;
  u64* fixed_point;
};

// Where several items share a KV head, each writes dk and dv to a run of batch entries of its own.
struct BackwardParameters {
  Walk walk;
  Rows q, k, v, dout, delta, dq, dk, dv;
  LseRows lse;
  bool add_dq;  // else overwritten; the fused form always adds
  bool add_dkv;
  int* dq_semaphores;  // [batch][head][slot][warpgroup]: the key tile that may add next
  InputGradient dinputs[kMaxInputs];
};

// The row-wise kernels give this many neighbouring lanes to each row.
constexpr int kLanesPerRow = 8;
constexpr int kRowThreads = 256;

struct Move {
  MoveCall call;
  int parts = 1;  // an fp32 source may be the sum of so many runs of batch entries
  // Raw sums lack `scale`, and of each eight columns they have the even ones first.
  bool is_raw_dq = false;
  float scale = 1;
};

// One launch for several moves, as each launch costs microseconds.
constexpr int kMaxMoves = 3;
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

// Joins the partial results in `splits` runs of batch entries. Neighbouring lanes take the same
// four columns of a few splits each, so that all loads are in flight at once.
constexpr int kSplitsPerLane = 4;
struct JoinCall {
  RowExtents extents;
  int splits;
  Rows parts_out, out;
  LseRows parts_lse, lse;
  PerHead sinks;
  int lane_bits = 0;  // log2 of the lanes that share four columns
};

// Copies one-byte elements whose rows are adjacent to a tensor whose columns are.
constexpr int kTransposeTile = 64;
struct TransposeCall {
  RowExtents extents;
  Rows source, target;
  i64 column_stride;
};

// The new keys, the new values or the queries, which take the blocks from `first_block` on.
struct AppendPart {
  RowExtents extents;
  Rows source, target;
  Descale descale;
  int first_block;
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

struct FixedPointSumCall {
  InputGradient gradient;
  i64 num_elements;
};

}  // namespace fj
