// Stores a consumer's 16-bit output by way of shared memory, so that it need neither shuffle its
// rows together nor wait for them to leave. Each warp minds its own rows.
#pragma once

#include "hopper/tile.cuh"

namespace fj {

class OutputStaging {
 public:
  template <int N>
  FJ_DEVICE void store(const ForwardParameters& p, const Destination& to, const float (&out)[N]) {
    u32 words[N / 2];
    FJ_UNROLL
    for (int i = 0; i < N / 2; ++i) words[i] = pack<Config::kOutType>(out[2 * i], out[2 * i + 1]);
    // Or the addresses would be kept in registers all through the loop.
    const u32 thread = opaque(thread_index());
    const u32 tile_row = thread / kWarpThreads % kGroupWarps * kOutBoxRows;
    const u32 first = tile_.chunk_address(tile_row + thread % 16, thread / 16 % 2);
    const int row = to.rows[0] - thread % kWarpThreads / 4;
    const int count = least(to.end_row - row, kOutBoxRows);
    Coordinates box =
        box_at<Config::kOutType>(p.out, kOutBoxRows, to.batch, to.heads[0], row, count);
    tma_wait_read();
    sync_warp();
    FJ_UNROLL
    for (int i = 0; i < N / 8; ++i) store_matrices(Staged::matrix_row(first, i), words + 4 * i);
    fence_async_proxy();
    sync_warp();
    if (elect_one() && count > 0) {
      FJ_UNROLL
      for (int slab = 0; slab < Staged::kSlabs; ++slab, box.at[0] += kSlabColumns) {
        tma_store(p.out_map, box, tile_.address(tile_row, slab));
      }
      tma_commit();
    }
  }

  // Before the block ends.
  FJ_DEVICE static void finish() { tma_wait_written(); }

 private:
  using Staged = Tile<kGroupRows, Config::kValueDim, Config::kOutType>;
  Staged tile_;
};

}  // namespace fj
