// Joins the splits of decoding's items, and gives the requests without keys their results.
#pragma once

#include "common/merge.cuh"
#include "common/parameters.cuh"
#include "ptx/barrier.cuh"
#include "ptx/memory.cuh"
#include "ptx/warp.cuh"

namespace fj {

// Four columns of a partial result.
struct Part {
  LogSumExp lse;
  Floats4 sum{};

  FJ_DEVICE void absorb(const Part& other) {
    const Merged both = merge(lse, other.lse);
    lse = both.lse;
    FJ_UNROLL
    for (int i = 0; i < 4; ++i)
      sum.at[i] = sum.at[i] * both.weight_a + other.sum.at[i] * both.weight_b;
  }
  FJ_DEVICE Part of_lane(int lane_bit) const {
    Part other{{shuffle_xor(lse.rounded, lane_bit), shuffle_xor(lse.residual, lane_bit)}};
    FJ_UNROLL
    for (int i = 0; i < 4; ++i) other.sum.at[i] = shuffle_xor(sum.at[i], lane_bit);
    return other;
  }
};

FJ_DEVICE void store_joined(const JoinCall& call, int batch, int row, int head, int column,
                            Part total) {
  if (call.sinks.data != nullptr) total.absorb({{read_number(call.sinks, head)}});
  if (column == 0) total.lse.store(call.lse, batch, row, head);
  if (call.out.type == FloatType::fp32) {
    *reinterpret_cast<Floats4*>(row_of<float>(call.out, batch, row, head) + column) = total.sum;
    return;
  }
  const float* sum = total.sum.at;
  u32* pairs = reinterpret_cast<u32*>(row_of<short>(call.out, batch, row, head) + column);
  FJ_UNROLL
  for (int j = 0; j < 2; ++j) {
    pairs[j] = call.out.type == FloatType::bf16 ? pack<FloatType::bf16>(sum[2 * j], sum[2 * j + 1])
                                                : pack<FloatType::fp16>(sum[2 * j], sum[2 * j + 1]);
  }
}

// Neighbouring lanes take the same four columns of a few splits each, so that all loads are in
// flight at once. The order of the sums depends only on the number of splits.
FJ_DEVICE void join_share(const JoinCall& call, const SplitNote& note, u32 thread) {
  int lane_bits = 0;
  while (1 << lane_bits < kWarpThreads && kSplitsPerLane << lane_bits < note.splits) ++lane_bits;
  const int lanes = 1 << lane_bits;
  const int own = thread & (lanes - 1);
  const int all = note.queries * call.heads.value() * call.quads.value();
  const int share = u32(all + note.splits - 1) / note.splits;
  const int end = least((note.split + 1) * share, all);
  FJ_NO_UNROLL
  for (int quad = note.split * share + (thread >> lane_bits); any_lane(quad < end);
       quad += call.blocks_per_note.value() * kRowThreads >> lane_bits) {
    const u32 item_row = call.quads.quotient(quad);
    const int column = call.quads.remainder(quad) * 4;
    wait_for_previous_kernel();  // only now, as what came before takes long
    Part total;
    FJ_NO_UNROLL
    for (int first = 0; first < note.splits; first += kSplitsPerLane * lanes) {
      Part parts[kSplitsPerLane];
      FJ_UNROLL
      for (int i = 0; i < kSplitsPerLane; ++i) {
        const int split = first + i * lanes + own;
        if (quad >= end || split >= note.splits) continue;
        const int row = note.part_row(split) + item_row;
        const float* four = call.parts + i64{row} * call.quads.value() * 4 + column;
        parts[i] = {LogSumExp::load(call.parts_lse, row, 0, 0),
                    *reinterpret_cast<const Floats4*>(four)};
      }
      FJ_UNROLL
      for (int i = 0; i < kSplitsPerLane; ++i) total.absorb(parts[i]);
    }
    FJ_NO_UNROLL
    for (int bit = 1; bit < lanes; bit *= 2) total.absorb(total.of_lane(bit));
    if (quad >= end || own != 0) continue;
    store_joined(call, note.batch, note.row + call.heads.quotient(item_row),
                 note.head + call.heads.remainder(item_row), column, total);
  }
}

// A block for each.
FJ_DEVICE void fill_empty_requests(const JoinCall& call) {
  const int row_quads = call.all_heads * call.quads.value();
  FJ_NO_UNROLL
  for (int request = block_index(); request < call.requests; request += num_blocks()) {
    const Interval rows = rows_of_request(call.queries, request);
    if (!call.left_queries.contains(rows.size()) || !cached_rows(call.cache, request).empty())
      continue;
    const int batch = call.queries.cu_seqlens == nullptr ? request : 0;
    FJ_NO_UNROLL
    for (int quad = thread_index(); quad < rows.size() * row_quads; quad += kRowThreads) {
      store_joined(call, batch, rows.min + quad / row_quads, call.quads.quotient(quad % row_quads),
                   call.quads.remainder(quad) * 4, {});
    }
  }
}

// The attention kernel lets this one start once it has released the outline and the notes.
FJ_DEVICE void join_splits(const JoinCall& call) {
  const int count = load_acquire(&call.outline->num_notes);
  const u32 thread = call.blocks_per_note.remainder(block_index()) * kRowThreads + thread_index();
  FJ_NO_UNROLL
  for (int index = call.blocks_per_note.quotient(block_index()); index < count;
       index += call.blocks_per_note.quotient(num_blocks())) {
    const SplitNote note = call.notes[index];
    if (note.splits > 1) join_share(call, note, thread);
  }
  if (call.outline->has_empty != 0) fill_empty_requests(call);
  // One block must wait in any case, as the next kernel waits only for this one.
  if (block_index() == 0) wait_for_previous_kernel();
}

}  // namespace fj
