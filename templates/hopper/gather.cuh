// How a query's own keys, and its heads, reach shared memory. TMA would need an instruction for
// every 128 bytes of a key, so a warp copies them.
#pragma once

#include "hopper/tile.cuh"
#include "ptx/copy.cuh"

namespace fj {

// One step's keys. The whole warp calls each function.
class Gather {
 public:
  // This waits for the list, so it is best made while the buffer is still in use.
  FJ_DEVICE Gather(const Walk& walk, const Bindings& bindings, const Step& step)
      : head_(step.kv_head) {
    FJ_UNROLL
    for (int i = 0; i < kInLane; ++i) {
      keys_[i] = find_key(walk, bindings, step, i * kWarpThreads + lane_index());
    }
  }
  // Of no keys.
  Gather() = default;

  // Eight lanes take a row of an atom. The addresses come in batches, since a shuffle between two
  // copies would wait for the first to leave the queue.
  template <class TileType>
  FJ_DEVICE void copy(TileType& tile, const Rows& tensor) const {
    const u32 lane = opaque(thread_index()) % kWarpThreads;  // or addresses would be hoisted
    const u32 chunk = lane % 8;
    FJ_UNROLL
    for (int i = 0; i < kInLane; ++i) {
      const ListedKey& key = keys_[i];
      const u64 own = key.entry < 0
                          ? 0
                          : reinterpret_cast<u64>(row_of<short>(tensor, key.entry, key.row, head_));
      FJ_UNROLL
      for (int first = 0; first < kWarpThreads; first += kBatch * kRowsAtOnce) {
        const u32 row = first + lane / 8;
        u64 sources[kBatch];
        FJ_UNROLL
        for (int j = 0; j < kBatch; ++j) sources[j] = shuffle(own, row + j * kRowsAtOnce);
        const u32 target = opaque(tile.chunk_address(i * kWarpThreads + row, chunk));
        FJ_UNROLL
        for (int j = 0; j < kBatch; ++j) {
          // Four rows on, the swizzle flips one bit.
          copy_row<TileType>((target ^ j % 2 * 64) + j * kRowsAtOnce * kAtomRowBytes, sources[j],
                             chunk);
        }
      }
    }
  }

  FJ_DEVICE void write_positions(GatheredKeys& target, Step& step) const {
    int signs = 0;
    FJ_UNROLL
    for (int i = 0; i < kInLane; ++i) {
      target.at[i * kWarpThreads + lane_index()] = keys_[i].position;
      signs |= keys_[i].position;
    }
    const bool is_whole = !any_lane(signs < 0);
    if (lane_index() == 0) target.attach(step, is_whole);
  }

  // `full` completes once the copies have landed. Its consumers need a fence_async_proxy().
  FJ_DEVICE static void signal(Barrier& full) {
    full.expect_copies();
    Ring<1>::arrive_as_warp(full);
  }
  // Before the warp ends.
  FJ_DEVICE static void finish() {
    commit_copies();
    await_copies<0>();
  }

 private:
  static constexpr int kInLane = greatest(kTileColumns / kWarpThreads, 1);
  static constexpr int kRowsAtOnce = kWarpThreads / 8;
  static constexpr int kBatch = kMovesRegisters && Config::kProducerRegisters < 56 ? 4 : 8;

  // A null source gives zeros.
  template <class TileType>
  FJ_DEVICE static void copy_row(u32 target, u64 source, u32 chunk) {
    constexpr int kChunks = TileType::kRowBytes / 16;
    FJ_UNROLL
    for (int atom = 0; atom < TileType::kAtoms; ++atom) {
      copy_async<16>(target + atom * TileType::kAtomBytes,
                     reinterpret_cast<const char*>(source + chunk * 16 + atom * kAtomRowBytes),
                     source != 0 && (8 * atom + 8 <= kChunks || 8 * atom + chunk < kChunks));
    }
  }

  int head_ = 0;
  ListedKey keys_[kInLane];
};

// One thread calls. `tensor` has been through heads_as_rows().
FJ_DEVICE void load_heads(auto& tile, const TensorMap& map, const Rows& tensor, const Walk& walk,
                          const Step& step, Barrier& full) {
  tile.load(map, tensor, step.batch_entry, step.rows.row, heads_of(walk, step), full);
}

// The same for the scheduler warp, long before.
template <class TileType>
FJ_DEVICE void prefetch_heads(const TensorMap& map, const Rows& tensor, const Walk& walk,
                              const Step& item) {
  if (!elect_one()) return;
  TileType::prefetch(map, tensor, item.batch_entry, item.rows.row,
                     {item.head, 0, walk.order.heads_per_item});
}

}  // namespace fj
