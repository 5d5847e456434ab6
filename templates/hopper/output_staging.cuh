// Stores a consumer's 16-bit output by way of shared memory. The consumer need not shuffle its rows
// together, and a storing warp spares it the addresses and the waits.
#pragma once

#include "common/epilogue.cuh"
#include "hopper/tile.cuh"

namespace fj {

using OutputTile = Tile<kGroupRows, Config::kValueDim, Config::kOutType>;

class OutputChannel {
 public:
  FJ_DEVICE void init() { ring_.init(kGroupWarps, 1); }

  // For the consumer; `n` counts its tiles, and `last` is a step of the item that `out` belongs to.
  FJ_DEVICE bool is_free(u32 n) { return ring_.is_free(n); }
  template <int N>
  FJ_DEVICE void send(OutputTile& tile, const float (&out)[N], const Epilogue& epilogue,
                      const Step& last, u32 n, bool was_free) {
    u32 words[N / 2];
    FJ_UNROLL
    for (int i = 0; i < N / 2; ++i) words[i] = pack<Config::kOutType>(out[2 * i], out[2 * i + 1]);
    const Item item{last.batch_entry, last.head, last.rows.row, last.stored_rows};
    const u32 thread = opaque(thread_index()) % kGroupThreads;  // or addresses would be hoisted
    const u32 warp_row = thread / kWarpThreads * 16;
    const u32 first = tile.chunk_address(warp_row + thread % 16, thread / 16 % 2);
    const u32 own_row = thread % Layout::kRows;
    const LogSumExp lse = epilogue.log_sum_exp(own_row);
    Barrier& full = ring_.acquire(n, was_free);
    FJ_UNROLL
    for (int i = 0; i < N / 8; ++i) store_matrices(OutputTile::matrix_row(first, i), words + 4 * i);
    lses_[warp_row + thread / 4 % 8 + Layout::row_at(own_row)] = {lse.rounded, lse.residual};
    item_ = item;
    ring_.arrive_as_warp(full);
  }
  FJ_DEVICE void close(u32 n) {
    Barrier& full = ring_.acquire(n);
    item_.rows = -1;
    ring_.arrive_as_warp(full);
  }

  // For the storing warp. False once the consumer has closed the channel.
  FJ_DEVICE bool store(const OutputTile& tile, const HopperForward& p, int group, u32 n) {
    ring_.wait(n);
    const Item item = item_;
    if (item.rows < 0) return false;
    if (elect_one()) store_tile(tile, p, item, group);
    FJ_NO_UNROLL
    for (int row = lane_index(); row < kGroupRows; row += kWarpThreads) {
      const ItemRow at(p.walk, group * kGroupRows + row);
      const LogSumExp lse{lses_[row].at[0], lses_[row].at[1]};
      if (at.position < item.rows)
        lse.store(p.lse, item.batch, item.row + at.position, item.head + at.head);
    }
    if (elect_one()) tma_wait_read();
    ring_.release(n);
    return true;
  }

 private:
  struct alignas(16) Item {
    int batch, head, row, rows;
  };

  FJ_DEVICE static void store_tile(const OutputTile& tile, const HopperForward& p, const Item& item,
                                   int group) {
    const ItemRow first(p.walk, group * kGroupRows);
    const int rows = least(tile_queries(p.walk), kGroupRows);
    const int count = least(item.rows - first.position, rows);
    if (count <= 0) return;
    Coordinates box = box_at<Config::kOutType>(p.out, rows, item.batch, item.head + first.head,
                                               item.row + first.position, count);
    fence_async_proxy();  // for the consumer's writes, which spares it the wait
    FJ_UNROLL
    for (int atom = 0; atom < OutputTile::kAtoms; ++atom, box.at[0] += kAtomColumns) {
      tma_store(p.out_map, box, tile.address(0, atom));
    }
    tma_commit();
  }

  Item item_;
  Floats2 lses_[kGroupRows];
  Ring<1> ring_;
};

}  // namespace fj
