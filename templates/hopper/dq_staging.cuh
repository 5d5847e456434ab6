// Adds a consumer's 64 x 64 share of a step's dQ to global memory: the consumer leaves it in shared
// memory, and a storing warp has the copy engine add it, if need be in a fixed order.
#pragma once

#include "hopper/tile.cuh"

namespace fj {

// Two boxes of [64 queries][32 floats] in the 128-byte swizzle.
struct DqBlock {
  static constexpr int kBoxColumns = 32;
  static constexpr int kBoxBytes = kGroupRows * kSlabRowBytes;
  char bytes[2 * kBoxBytes];

  // The block is computed transposed, for then a warp's stores fall in 32 different banks.
  FJ_DEVICE void write_transposed(const float (&dq)[32], float factor) {
    const u32 column = first_row();
    const u32 query = first_column();
    const u32 first = opaque(shared_address(bytes) + column / kBoxColumns * kBoxBytes +
                             query * kSlabRowBytes + (column % kBoxColumns * 4 ^ query * 16));
    FJ_UNROLL
    for (int i = 0; i < 32; ++i) {
      // The next query and the column 8 further each flip bits that the other leaves alone.
      const u32 place = first ^ i % 2 * (kSlabRowBytes + 16) ^ half_of(i) * 32;
      store_shared(place + i / 4 * 8 * kSlabRowBytes, dq[i] * factor);
    }
  }
};

class DqChannel {
 public:
  // The consumers share a step's dQ by columns, or if there are only 64 of those, by queries.
  static constexpr bool kSplitsQueries = Config::kTileQueries > kGroupRows;

  FJ_DEVICE void init() { ring_.init(kGroupWarps, 1); }

  // For the consumer; `n` is the step that `dq` belongs to.
  FJ_DEVICE void send(DqBlock& block, const float (&dq)[32], float factor, const Step& step,
                      u32 n) {
    Barrier& full = ring_.acquire(n);
    block.write_transposed(dq, factor);
    if (thread_index() % kGroupThreads == 0) {
      target_ = {step.flags,          step.batch_entry, step.head,    step.columns.row,
                 step.columns.loaded, step.column_slot, step.row_tile};
    }
    fence_async_proxy();
    ring_.arrive_as_warp(full);
  }

  FJ_DEVICE void close(u32 n) {
    Barrier& full = ring_.acquire(n);
    if (thread_index() % kGroupThreads == 0) target_.flags = Step::kEnd;
    ring_.arrive_as_warp(full);
  }

  // For the storing warp.
  FJ_DEVICE void drain(const BackwardParameters& p, const DqBlock& block, int group) {
    for (u32 n = 0;; ++n) {
      ring_.wait(n);
      if ((target_.flags & Step::kEnd) != 0) break;
      const int skipped = kSplitsQueries ? group * kGroupRows : 0;
      const int count = least(target_.count - skipped, kGroupRows);
      const bool follows = (target_.flags & Step::kFollows) != 0;
      const int key_tile = target_.key_tile;
      int* turn = Config::kOrderedDq ? turn_of(p, group) : nullptr;
      if (count > 0 && elect_one()) {
        while (Config::kOrderedDq && follows && load_acquire(turn) != key_tile) pause();
        add(p, block, target_.row + skipped, count, kSplitsQueries ? 0 : group * kSlabColumns);
      }
      ring_.release(n);
      if (Config::kOrderedDq && count > 0 && elect_one()) {
        tma_wait_written();
        add_release(turn, follows ? 1 : key_tile + 1);
      }
    }
    if (elect_one()) tma_wait_written();
  }

 private:
  struct Target {
    u32 flags;
    int batch_entry, head, row, count, slot, key_tile;
  };

  FJ_DEVICE int* turn_of(const BackwardParameters& p, int group) const {
    const i64 stream = target_.batch_entry * p.walk.problem.heads + target_.head;
    return p.dq_turns + (stream * p.walk.order.q_slots + target_.slot) * Config::kConsumers + group;
  }

  FJ_DEVICE void add(const BackwardParameters& p, const DqBlock& block, int row, int count,
                     int first_column) const {
    Coordinates box = box_at<kGroupRows, 4>(p.dq, target_.batch_entry, target_.head, row, count);
    FJ_UNROLL
    for (int i = 0; i < 2; ++i) {
      box.at[0] = first_column + i * DqBlock::kBoxColumns;
      const u32 source = shared_address(block.bytes) + i * DqBlock::kBoxBytes;
      if (box.at[0] < Config::kHeadDim && !(Config::kX & 4)) tma_add(p.dq_map, box, source);
    }
    tma_commit();
    tma_wait_read();
  }

  Ring<1> ring_;
  Target target_;
};

}  // namespace fj
