// Hands out work items to persistent blocks, in order, from a counter in the workspace.
#pragma once

#include "common/arithmetic.cuh"
#include "common/parameters.cuh"
#include "ptx/memory.cuh"
#include "ptx/warp.cuh"

namespace fj {

// What a work index stands for; see WorkOrder.
struct Item {
  u32 batch_head;
  int slot;

  FJ_DEVICE static Item at(const WorkOrder& order, u32 number) {
    const Divisor& slots = Config::kKeysOuter ? order.kv_slots : order.q_slots;
    const u32 after_first = order.first_swizzle_size.value();
    const u32 before_last = order.num_batch_heads - order.last_swizzle_size.value();
    const bool in_first = number < after_first * slots.value();
    const bool in_last = number >= before_last * slots.value();
    const u32 first = in_last ? before_last : in_first ? 0 : after_first;
    const Divisor& width = in_last    ? order.last_swizzle_size
                           : in_first ? order.first_swizzle_size
                                      : order.swizzle_size;
    const u32 place = number - first * slots.value();
    const u32 line = width.quotient(place);
    const int slot = slots.remainder(line);
    // Under a causal mask the last queries and the first keys have most to do.
    return {first + slots.quotient(line) * width.value() + width.remainder(place),
            Config::kKeysOuter ? slot : slots.value() - 1 - slot};
  }
};

// The workspace may hold anything, and clearing it would cost a second launch. So a live counter
// carries a tag, which the first block to come sets and the last draw removes.
//
// If blocks wait for each other's items (`Ordered`), every item is drawn: a block that is not yet
// resident then holds none. Otherwise each block starts at once on the item of its own number.
template <bool Ordered>
class TileCounter {
 public:
  FJ_DEVICE TileCounter(const WorkOrder& order, const int& num_items)
      : order_(order), num_items_(num_items) {}

  // The whole warp calls. Each block must go on until it gets `num_items` or more.
  FJ_DEVICE int next(bool is_first) const {
    if (!Ordered && is_first) return block_index();
    if (!is_needed()) return num_items_;
    int drawn = 0;
    if (lane_index() == 0) drawn = draw();
    return shuffle(drawn, 0) + (Ordered ? 0 : num_blocks());
  }

  // Once, before the first draw.
  FJ_DEVICE void open() const {
    if (!is_needed() || lane_index() != 0) return;
    const u64 found = atomic_compare_exchange(order_.counter, 0, kTag);
    if (found != 0 && found - kTag >= num_draws()) {
      atomic_compare_exchange(order_.counter, found, kTag);
    }
  }

 private:
  // As floats of any width these bits are signalling NaNs, which no arithmetic leaves behind.
  static constexpr u64 kTag = 0xff93'7fa5'ffb1'0000ULL;

  FJ_DEVICE bool is_needed() const {
    return Config::kDecode ? num_items_ > num_blocks() : order_.counter != nullptr;
  }
  FJ_DEVICE u32 num_draws() const { return num_items_ + (Ordered ? num_blocks() : 0); }

  FJ_DEVICE int draw() const {
    const u32 drawn = static_cast<u32>(atomic_add(order_.counter, 1) - kTag);
    if (drawn + 1 == num_draws()) atomic_exchange(order_.counter, 0);
    return static_cast<int>(drawn);
  }

  const WorkOrder& order_;
  const int& num_items_;
};

}  // namespace fj
