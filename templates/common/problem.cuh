// What a call is given, as plain structs. The host includes this file too, so both sides agree on
// every offset, and the CPU back end reads the same description as the kernels.
#pragma once

namespace fj {

using i64 = long long;
using u64 = unsigned long long;
using u32 = unsigned;

constexpr int kMaxInputs = 16;
constexpr int kMaxScalars = 32;
constexpr int kMaxInputRank = 4;
// Bounds lengths, positions and batch indices, so that sums of a few of them fit in 32 bits.
constexpr int kMaxLength = 1 << 28;
constexpr int kMaxHeads = 1 << 16;

enum class FloatType : int { fp16, bf16, fp32, e4m3, e5m2 };

constexpr int bytes_of(FloatType type) {
  return type == FloatType::fp32 ? 4 : type < FloatType::fp32 ? 2 : 1;
}

// A tensor as [batch][row][head] of contiguous vectors, or of single numbers for the log-sum-exp
// and its kin. Strides count elements. Packed tensors have one batch entry. Null: not given.
struct Rows {
  void* data;
  i64 batch_stride;
  i64 row_stride;
  i64 head_stride;
  FloatType type;
};

// Log-sum-exps; see LogSumExp. Absent residuals read as 0.
struct LseRows {
  Rows rounded;
  Rows residual;
};

constexpr bool is_finite_from(float size, float x) {
  const float magnitude = x < 0 ? -x : x;
  return magnitude >= size && magnitude <= 0x1.fffffep127F;
}

// From this size on, the rounding of a row's maximum or log-sum-exp would show in such weights.
constexpr float large_lse(FloatType weights) {
  return weights == FloatType::bf16 ? 2048 : weights == FloatType::fp16 ? 256 : 16;
}

// From this size on, a log-sum-exp without its residual could make weights wrong by 0.1%, and is
// a fault wherever that would show.
constexpr float kNeedsResidual = 0x1p14F;

// One number for each query head of the whole problem. Null: not given.
struct PerHead {
  void* data;
  i64 stride;
  int size;
  FloatType type;
};

// The queries or the keys of a call: rows [0, rows) in memory are tokens [start, start + rows) of
// `total`. Sequence i of a packed call is tokens [cu_seqlens[i], cu_seqlens[i + 1]).
struct Side {
  const int* cu_seqlens;  // null unless packed
  int rows;
  int start;
  int total;
};

struct Dropout {
  const u64* seed;   // seed and offset; null without dropout
  u32 threshold;     // a weight is dropped if its hash is below this
  float keep_scale;  // 1 / (1 - rate)
};

// int32 [batch entry][group of heads][block of queries], and for indices a last axis of stride 1.
struct ListView {
  const int* data;  // null: not given
  i64 batch_stride;
  i64 group_stride;
  i64 row_stride;
};

struct BlockList {
  ListView indices;
  ListView counts;  // null: `width`
  int width;
};

// The blocks of keys that each block of queries attends to. Block n of the queries is their rows
// from n * q_block on, whichever sequences those belong to; keys count from their sequence's first.
struct BlockLists {
  int q_block;  // 0: the call has no lists
  int kv_block;
  int entries;  // 1 if the whole batch shares the lists
  int groups;
  BlockList cut;   // by the mask
  BlockList full;  // which the mask leaves alone
};

struct Problem {
  Side q;
  Side kv;
  int batch;  // sequences, if packed
  int heads;
  int kv_heads;
  int batch_offset;
  int head_offset;
  float scale;
  Dropout dropout;
  BlockLists lists;

  [[nodiscard]] constexpr bool has(const Side& side) const {
    return side.rows > 0 && (batch > 0 || side.cu_seqlens != nullptr);
  }
};

// What an fp8 tensor's stored numbers are multiplied by: [batch entry or sequence][KV head].
struct Descale {
  const float* data;  // null: 1
  i64 batch_stride;
  i64 head_stride;
};

struct Descales {
  Descale q, k, v;
};

// Rotates the first `dim` elements of new keys and of queries. Row t of a request is at position
// clamp(lengths[r], 0, capacity) + t, which is cut to the tables' last.
struct Rotary {
  const void* cos;  // [position][dim / 2]; null: no rotation
  const void* sin;
  i64 cos_stride;
  i64 sin_stride;
  FloatType type;
  int positions;
  int dim;
  bool interleaved;      // pairs are neighbours, not the two halves
  bool advance_queries;  // else every query has t = 0
};

struct InputView {
  const void* data;
  i64 strides[kMaxInputRank];
  int sizes[kMaxInputRank];  // at least 1
};

union ScalarValue {
  int integer;
  float real;
};

// A kernel declares only as many inputs as its variant has, and so takes a prefix of the host's.
template <int Inputs>
struct BindingsFor {
  ScalarValue scalars[kMaxScalars];
  InputView inputs[Inputs > 0 ? Inputs : 1];
};

struct FaultRecord;

// The extents of a row-wise operation. `width` is a multiple of 8.
struct RowExtents {
  int batch, rows, heads, width;
};

// Attention over some of the keys. A row whose log-sum-exp is minus infinity is not read.
struct MergePart {
  Rows out;
  LseRows lse;  // a residual that is absent or NaN is not known
};

// out, lse = the merge of `count` parts and, if given, the sinks. `lse` may be absent, and both may
// be those of a part.
constexpr int kMaxMergeParts = 16;
struct MergeCall {
  RowExtents extents;
  Rows out;
  LseRows lse;
  PerHead sinks;
  int head_offset;
  int count;
  FaultRecord* faults;
  MergePart parts[kMaxMergeParts];
};

// New keys or values on their way into a cache, or queries to be rotated. On a GPU they take the
// blocks from `first_block` on.
struct AppendPart {
  RowExtents extents;
  Rows source, target;
  Descale descale;
  int first_block;
};

// target = source, or target += source, between any types and strides. An absent source is zero.
// Here `width` may also be 1.
struct MoveCall {
  RowExtents extents;
  Rows source, target;
  bool add;
};

// delta = rowsum(out * dout) - dlse, in fp32. `dlse` may be absent.
struct DeltaCall {
  RowExtents extents;
  Rows out, dout, dlse, delta;
  Rows bare_lse;  // to be checked, if the call has no residuals
};

}  // namespace fj
