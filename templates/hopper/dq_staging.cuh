// Adds a consumer's 64 x 64 share of a step's dQ to global memory: the consumer leaves it in shared
// memory, and a storing warp has TMA add it, if need be in a fixed order.
#pragma once

#include "common/score_gradient.cuh"
#include "hopper/tile.cuh"

namespace fj {

// Two boxes of [64 queries][32 floats] in the 128-byte swizzle.
struct DqBlock {
  static constexpr int kBoxColumns = 32;
  static constexpr int kBoxBytes = kGroupRows * kAtomRowBytes;
  char bytes[2 * kBoxBytes];

  // Of a thread's first store.
  FJ_DEVICE u32 address(const HopperBackward& p) const {
    const u32 thread = opaque(thread_index()) % kGroupThreads;
    return p.dq_is_raw ? raw_address(thread) : transposed_address(thread);
  }

  // `dq` is transposed, unless the sums are raw.
  FJ_DEVICE static void write(u32 address, const float (&dq)[32], const HopperBackward& p) {
    const u32 first = opaque(address);
    if (p.dq_is_raw) {
      write_raw(first, dq);
    } else {
      write_transposed(first, dq, p.walk.problem.scale);
    }
  }

 private:
  // A matrix store needs a quarter of the instructions. It takes a word from each of a row's four
  // lanes, which is why raw sums have the even columns first.
  FJ_DEVICE u32 raw_address(u32 thread) const {
    const u32 query = thread / 16 * 8 + thread % 8;
    return shared_address(bytes) + query * kAtomRowBytes + (thread / 8 % 2 ^ thread % 8) * 16;
  }
  FJ_DEVICE static void write_raw(u32 first, const float (&dq)[32]) {
    FJ_UNROLL
    for (int i = 0; i < 32; i += 4) {
      const u32 words[] = {bits_of(dq[i]), bits_of(dq[i + 1]), bits_of(dq[i + 2]),
                           bits_of(dq[i + 3])};
      store_matrices((first ^ i % 16 * 8) + i / 16 * kBoxBytes, words);
    }
  }

  // From the transpose, a warp's single words fall in 32 different banks.
  FJ_DEVICE u32 transposed_address(u32 thread) const {
    const u32 column = thread / kWarpThreads * 16 + thread / 4 % 8;
    const u32 query = thread % 4 * 2;
    return shared_address(bytes) + column / kBoxColumns * kBoxBytes + query * kAtomRowBytes +
           (column % kBoxColumns * 4 ^ query * 16);
  }
  FJ_DEVICE static void write_transposed(u32 first, const float (&dq)[32], float factor) {
    FJ_UNROLL
    for (int i = 0; i < 32; ++i) {
      // The next query and the column 8 further each flip bits that the other leaves alone.
      const u32 place = first ^ i % 2 * (kAtomRowBytes + 16) ^ Layout::row_of(i) * 32;
      store_shared(place + i / 4 * 8 * kAtomRowBytes, dq[i] * factor);
    }
  }
};

class DqChannel {
 public:
  // The consumers share a step's dQ by columns, or if there are only 64 of those, by queries.
  static constexpr bool kSplitsQueries = Config::kTileQueries > kGroupRows;

  FJ_DEVICE void init() { ring_.init(kGroupWarps, 1); }

  // For the consumer; `n` is the step that `dq` belongs to.
  FJ_DEVICE bool is_free(u32 n) { return ring_.is_free(n); }
  FJ_DEVICE void send(u32 address, const float (&dq)[32], const HopperBackward& p, u32 n,
                      bool was_free) {
    Barrier& full = ring_.acquire(n, was_free);
    DqBlock::write(address, dq, p);
    ring_.arrive_as_warp(full);
  }
  // `n` is the step that ends the block's work.
  FJ_DEVICE void close(u32 n) { ring_.arrive_as_warp(ring_.acquire(n)); }

  // For the storing warp. Until it releases n the consumer cannot finish step n + 2, so the queue
  // still holds step n.
  FJ_DEVICE void drain(const HopperBackward& p, const StepQueue& steps, const DqBlock& block,
                       int group) {
    for (u32 n = 0;; ++n) {
      ring_.wait(n);
      const Step& step = steps[n];
      if ((step.flags & Step::kEnd) != 0) break;
      const int skipped = kSplitsQueries ? group * kGroupRows : 0;
      const int count = least(step.columns.loaded - skipped, kGroupRows);
      const bool follows = (step.flags & Step::kFollows) != 0;
      const int key_tile = step.row_tile;
      int* semaphore =
          Config::kOrderedDq ? dq_semaphores_of(p, step, Config::kConsumers) + group : nullptr;
      if (count > 0 && elect_one()) {
        Coordinates box = box_at<FloatType::fp32>(p.dq, kGroupRows, step.batch_entry, step.head,
                                                  step.columns.row + skipped, count);
        box.at[0] = kSplitsQueries ? 0 : group * kAtomColumns;
        fence_async_proxy();  // for the consumer's writes, which spares it the wait
        if (Config::kOrderedDq && follows) {
          while (load_acquire(semaphore) != key_tile) pause();
          fence_async_proxy_global();  // acquiring orders only the generic proxy's accesses
        }
        if (Config::kGathersQueries) {
          add_to_queries(p, step, box.at[0], block);
        } else {
          add(p.dq_map, box, block, 0);
        }
        tma_commit();
        tma_wait_read();
      }
      ring_.release(n);
      if (Config::kOrderedDq && count > 0 && elect_one()) {
        tma_wait_written();  // which has a proxy fence of its own
        add_release(semaphore, follows ? 1 : key_tile + 1);
      }
    }
    if (elect_one()) tma_wait_written();
  }

 private:
  FJ_DEVICE static void add(const TensorMap& map, Coordinates box, const DqBlock& block, int row) {
    FJ_UNROLL
    for (int i = 0; i < 2; ++i, box.at[0] += DqBlock::kBoxColumns) {
      if (box.at[0] < Config::kHeadDim) {
        tma_add(map, box,
                shared_address(block.bytes) + i * DqBlock::kBoxBytes + row * kAtomRowBytes);
      }
    }
  }

  FJ_DEVICE static void add_to_queries(const HopperBackward& p, const Step& step, int column,
                                       const DqBlock& block) {
    FJ_NO_UNROLL
    for (int query = 0; query < kQueriesInStep; ++query) {
      if (gathered_row(step, query) < 0) continue;
      Coordinates box = box_of_query<FloatType::fp32>(p.dq, step, query);
      box.at[0] = column;
      add(p.dq_map, box, block, query * kHeadsOfQuery);
    }
  }

  Ring<1> ring_;
};

}  // namespace fj
