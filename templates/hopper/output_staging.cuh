// Stores a consumer's 16-bit output by way of shared memory, so that it need neither shuffle its
// rows together nor wait for them to leave. Each warp minds its own rows.
#pragma once

#include "hopper/tile.cuh"

namespace fj {

class OutputStaging {
 public:
  // `last` is a step of the item that `out` belongs to.
  template <int N>
  FJ_DEVICE void store(const float (&out)[N], const HopperForward& p, const Step& last, int group) {
    write(out);
    send(p, last, group);
  }

  // Before the block ends.
  FJ_DEVICE static void finish() { tma_wait_written(); }

 private:
  template <int N>
  FJ_DEVICE void write(const float (&out)[N]) {
    u32 words[N / 2];
    FJ_UNROLL
    for (int i = 0; i < N / 2; ++i) words[i] = pack<Config::kOutType>(out[2 * i], out[2 * i + 1]);
    const u32 thread = local_thread();
    const u32 first = tile_.chunk_address(warp_row(thread) + thread % 16, thread / 16 % 2);
    tma_wait_read();
    sync_warp();
    FJ_UNROLL
    for (int i = 0; i < N / 8; ++i) store_matrices(Staged::matrix_row(first, i), words + 4 * i);
  }

  FJ_DEVICE void send(const HopperForward& p, const Step& last, int group) {
    const u32 tile_row = warp_row(local_thread());
    const ItemRow first(p.walk, group * kGroupRows + tile_row);
    const int count = least(last.stored_rows - first.position, kOutBoxRows);
    Coordinates box =
        box_at<Config::kOutType>(p.out, kOutBoxRows, last.batch_entry, last.head + first.head,
                                 last.rows.row + first.position, count);
    fence_async_proxy();
    sync_warp();
    if (elect_one() && count > 0) {
      FJ_UNROLL
      for (int atom = 0; atom < Staged::kAtoms; ++atom, box.at[0] += kAtomColumns) {
        tma_store(p.out_map, box, tile_.address(tile_row, atom));
      }
      tma_commit();
    }
  }

  // Or the addresses would be kept in registers all through the loop.
  FJ_DEVICE static u32 local_thread() { return opaque(thread_index()); }
  FJ_DEVICE static u32 warp_row(u32 thread) {
    return thread / kWarpThreads % kGroupWarps * kOutBoxRows;
  }

  using Staged = Tile<kGroupRows, Config::kValueDim, Config::kOutType>;
  Staged tile_;
};

}  // namespace fj
