// What Hopper's kernels are launched with, beyond the common parameters. The host includes it too.
#pragma once

#include "common/parameters.cuh"

namespace fj {

// TMA's description of a tensor, which only the driver can write.
struct alignas(128) TensorMap {
  u64 opaque[16];
};

// A map's third and fourth axes are not the tensor's: they spell any offset from its start in units
// of 16 bytes, 30 bits each. hopper/tile.cuh says why.
constexpr int kMapUnitBytes = 16;
constexpr int kMapOffsetBits = 30;

// See hopper/stream_k.cuh. WorkOrder::num_items counts each of these items twice.
struct StreamK {
  int first_item;
  int num_items;
  char* handoffs;  // [divided item][consumer warp]
};

// What a warp hands on with an unfinished item: its 16 rows in fp32, and their softmax.
constexpr int handoff_bytes(int width) { return 16 * 4 * width + 1024; }

struct ForwardMaps {
  TensorMap q_map, k_map, v_map, out_map;
  TensorMap k_row_map, v_row_map;  // with boxes of one row, if pages may end inside a box
};
struct BackwardMaps {
  TensorMap q_map, k_map, v_map, dout_map;
  union {
    TensorMap dq_map, ds_map;
  };
};

struct HopperForward : ForwardMaps, ForwardParameters {
  static constexpr int kMaps = 4;  // side by side, from q_map on
  int box_rows = 0;  // of k_map and v_map in decoding: a tile, or a power of two that fits a page
  Divisor boxes_in_page{};
  StreamK stream_k{};
};

struct HopperBackward : BackwardMaps, BackwardParameters {
  static constexpr int kMaps = 5;
  StreamK stream_k{};
  bool finds_dv = false;  // see hopper/backward_sliced.cuh
  // See hopper/dq_clearing.cuh.
  int cleared_batch_heads = 0;    // before the launch
  int* cleared_shares = nullptr;  // for each (batch, head); null if the kernel has nothing to clear
};

}  // namespace fj
