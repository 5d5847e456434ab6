// Hands out work items to persistent blocks, in order, from a counter in the workspace.
#pragma once

#include "common/arithmetic.cuh"
#include "common/parameters.cuh"
#include "ptx/memory.cuh"
#include "ptx/warp.cuh"

namespace fj {

// The workspace may hold anything, and clearing it would cost a second launch. So a live counter
// carries a tag, which the first block to come sets and the last draw removes.
//
// If blocks wait for each other's items (`Ordered`), every item is drawn: a block that is not yet
// resident then holds none. Otherwise each block starts at once on the item of its own number.
template <bool Ordered>
class Tickets {
 public:
  FJ_DEVICE explicit Tickets(const WorkOrder& order) : order_(order) {}

  // The whole warp calls. Each block must go on until it gets `num_items` or more.
  FJ_DEVICE int next(bool is_first) const {
    if (!Ordered && is_first) return block_index();
    if (order_.counter == nullptr) return order_.num_items;
    int drawn = 0;
    if (lane_index() == 0) drawn = draw();
    return shuffle(drawn, 0) + (Ordered ? 0 : num_blocks());
  }

  // Once, before the first draw.
  FJ_DEVICE void open() const {
    if (order_.counter == nullptr || lane_index() != 0) return;
    const u64 found = atomic_compare_exchange(order_.counter, 0, kTag);
    if (found != 0 && found - kTag >= num_draws()) {
      atomic_compare_exchange(order_.counter, found, kTag);
    }
  }

 private:
  // As floats of any width these bits are signalling NaNs, which no arithmetic leaves behind.
  static constexpr u64 kTag = 0xff93'7fa5'ffb1'0000ULL;

  FJ_DEVICE u32 num_draws() const { return order_.num_items + (Ordered ? num_blocks() : 0); }

  FJ_DEVICE int draw() const {
    const u32 drawn = static_cast<u32>(atomic_add(order_.counter, 1) - kTag);
    if (drawn + 1 == num_draws()) atomic_exchange(order_.counter, 0);
    return static_cast<int>(drawn);
  }

  const WorkOrder& order_;
};

}  // namespace fj
