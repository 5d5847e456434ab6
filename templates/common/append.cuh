// Writes new keys and values into a KV cache, and rotates keys and queries on the way. Types and
// widths are run-time values, so one compile serves every variant.
#pragma once

#include "common/carry.cuh"
#include "common/index_checks.cuh"
#include "ptx/barrier.cuh"

namespace fj {

// The row that a group of kLanesPerRow lanes works on.
struct NewRow {
  int batch, row, head;
  int request;  // -1 if the row is past the end, or belongs to no request
  int token;    // its number among the request's rows

  FJ_DEVICE NewRow(const AppendPart& part, const Side& side, int requests) {
    const u32 index = (block_index() - part.first_block) * u32{kRowThreads / kLanesPerRow} +
                      thread_index() / kLanesPerRow;
    head = index % part.extents.heads;
    row = index / part.extents.heads % part.extents.rows;
    batch = index / part.extents.heads / part.extents.rows;
    request = -1;
    token = 0;
    if (batch >= part.extents.batch) return;
    const int owner = side.cu_seqlens == nullptr ? batch : last_to_start(side, requests);
    const Interval rows = rows_of_request(side, owner);
    if (!rows.contains(row)) return;
    request = owner;
    token = row - rows.min;
  }

 private:
  FJ_DEVICE int last_to_start(const Side& side, int requests) const {
    int first = 0;
    for (int end = requests; end - first > 1;) {
      const int middle = (first + end) / 2;
      (side.cu_seqlens[middle] <= row ? first : end) = middle;
    }
    return first;
  }
};

// `column` is below rotary.dim, whose halves are whole chunks.
FJ_DEVICE Chunk load_rotated(const Rows& tensor, i64 start, int column, const Rotary& rotary,
                             int position) {
  const int half = rotary.dim / 2;
  const bool second_half = column >= half;
  Chunk own = Chunk::load(tensor, start + column);
  Chunk other = Chunk::load(tensor, start + column + (second_half ? -half : half));
  Chunk rotated;
  FJ_UNROLL
  for (int i = 0; i < Chunk::kSize; ++i) {
    const int pair = rotary.interleaved ? (column + i) / 2 : column + i - (second_half ? half : 0);
    const bool second = rotary.interleaved ? i % 2 == 1 : second_half;
    const float partner = rotary.interleaved ? own[i ^ 1] : other[i];
    const float cos = read_number(rotary.cos, rotary.type, position * rotary.cos_stride + pair);
    const float sin = read_number(rotary.sin, rotary.type, position * rotary.sin_stride + pair);
    rotated[i] = own[i] * cos + (second ? partner : -partner) * sin;
  }
  return rotated;
}

// The last blocks compare every run with those before it, a square of kRowThreads at a time.
FJ_DEVICE void check_overlaps(const AppendCall& call) {
  auto& others = shared_storage<AppendRun[kRowThreads]>();
  const int runs = static_cast<int>(count_runs(call.cache, call.requests));
  for_each_square(runs, call.first_checking_block, [&](int row, int first) {
    if (first > row) return;
    const int own = row + thread_index();
    const AppendRun run = append_run(call.cache, call.requests, own);
    sync_block();
    others[thread_index()] = append_run(call.cache, call.requests, first + thread_index());
    sync_block();
    for (int i = 0; run.entry >= 0 && i < least(own - first, kRowThreads); ++i) {
      if (others[i].entry != run.entry) continue;
      raise_fault(call.faults, overlap_fault(call.cache, run, others[i]));
    }
  });
}

FJ_DEVICE void append_rows(const AppendCall& call) {
  // Otherwise the attention kernel follows, and has an idle warp for this.
  if (call.queries.rows == 0 && thread_index() < kWarpThreads) {
    check_requests(call.faults, call.cache, call.queries, call.requests);
  }
  if (block_index() >= call.first_checking_block) return check_overlaps(call);
  const bool queries = block_index() >= call.q.first_block;
  const bool values = !queries && block_index() >= call.v.first_block;
  const AppendPart& part = queries ? call.q : values ? call.v : call.k;
  const NewRow row(part, queries ? call.queries : call.cache.fresh, call.requests);
  if (row.request < 0 || (!queries && is_padding_request(call.cache, row.request))) return;
  const int position = length_before_append(call.cache, row.request) +
                       (queries && !call.rotary.advance_queries ? 0 : row.token);
  const int entry = queries ? row.batch : entry_of(call.cache, row.request, position);
  if (entry < 0) {
    if (call.cache.page_table != nullptr && position < call.cache.capacity) {
      raise_unless_padding(call.faults, call.cache, page_fault(call.cache, row.request, position));
    }
    return;
  }
  const int target_row = queries ? row.row : row_in_entry(call.cache, position);
  const int rotated = values || call.rotary.cos == nullptr ? 0 : call.rotary.dim;
  if (rotated > 0) {
    raise_unless_padding(call.faults, call.cache,
                         position_fault(call.rotary, row.request, position));
  }
  const i64 source = offset_of(part.source, row.batch, row.row, row.head);
  const i64 target = offset_of(part.target, entry, target_row, row.head);
  carry_vector(part, source, target, row.request, row.head, [&](int column) {
    return column < rotated ? load_rotated(part.source, source, column, call.rotary,
                                           least(position, call.rotary.positions - 1))
                            : Chunk::load(part.source, source + column);
  });
}

}  // namespace fj
