// Memory would idle for microseconds while a decoding block divides the batch. So the first
// consumer guesses that the batch is even, and starts the way to L2 of the tiles that would then
// come first.
#pragma once

#include "common/cache_index.cuh"
#include "common/step.cuh"
#include "common/tensor.cuh"
#include "ptx/memory.cuh"

namespace fj {

template <int Bytes>
FJ_DEVICE void prefetch_row(const Rows& tensor, int entry, int row, int head) {
  const char* first = static_cast<char*>(tensor.data) +
                      offset_of(tensor, entry, row, head) * bytes_of(Config::kKeyType);
  FJ_UNROLL
  for (int line = 0; line < Bytes; line += 128) prefetch_line(first + line);
}

// Each of `Threads` calls, with its number. The bytes are those that a key and a value have.
template <int Threads, int KeyBytes, int ValueBytes>
FJ_DEVICE void prefetch_first_tiles(const ForwardParameters& p, int thread) {
  constexpr int kRounds = greatest((128 << 10) / (KeyBytes + ValueBytes) / Threads, 1);
  const Walk& walk = p.walk;
  const Splitting& rule = walk.splitting;
  const int request = rule.even_pieces.quotient(block_index());
  if (request >= walk.problem.batch) return;
  const u32 piece = rule.even_pieces.remainder(block_index());
  const int head_run = walk.order.runs_per_entry.remainder(rule.even_splits.quotient(piece));
  const int head = walk.order.runs_per_kv_head.quotient(head_run);
  const Interval rows = cached_rows(walk.cache, request);
  const int tiles = (rows.size() + Config::kTileKeys - 1) / Config::kTileKeys;
  const int split = rule.even_splits.remainder(piece);
  const int end = rule.even_splits.quotient(tiles * (split + 1) + rule.even_splits.value() / 2);
  const int last = least(rows.min + end * Config::kTileKeys - 1, rows.max) - thread;
  int entries[kRounds];
  FJ_UNROLL
  for (int i = 0; i < kRounds; ++i) entries[i] = entry_of(walk.cache, request, last - i * Threads);
  FJ_UNROLL
  for (int i = 0; i < kRounds; ++i) {
    if (entries[i] < 0) continue;
    const int row = row_in_entry(walk.cache, last - i * Threads);
    prefetch_row<KeyBytes>(p.k, entries[i], row, head);
    prefetch_row<ValueBytes>(p.v, entries[i], row, head);
  }
}

}  // namespace fj
