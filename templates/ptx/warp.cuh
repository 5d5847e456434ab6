// Exchanges within a warp. All 32 lanes must make each call.
#pragma once

#include "ptx/base.cuh"

namespace fj {

FJ_DEVICE void sync_warp() { __syncwarp(); }

template <class T>
FJ_DEVICE T shuffle(T value, int source_lane) {
  return __shfl_sync(~0U, value, source_lane);
}
template <class T>
FJ_DEVICE T shuffle_xor(T value, int lane_bits) {
  return __shfl_xor_sync(~0U, value, lane_bits);
}

FJ_DEVICE int warp_sum(int value) { return __reduce_add_sync(~0U, value); }
FJ_DEVICE u32 warp_min(u32 value) { return __reduce_min_sync(~0U, value); }
FJ_DEVICE u32 warp_max(u32 value) { return __reduce_max_sync(~0U, value); }
FJ_DEVICE u32 ballot(bool vote) { return __ballot_sync(~0U, vote); }
FJ_DEVICE bool any_lane(bool vote) { return __any_sync(~0U, vote); }

// True in one lane, always the same. Unlike `lane == 0` it tells the assembler so, which then
// needs no loop round an instruction that takes uniform operands.
FJ_DEVICE bool elect_one() {
  u32 elected;
  asm volatile("{.reg .pred p; elect.sync _|p, 0xffffffff; selp.u32 %0, 1, 0, p;}" : "=r"(elected));
  return elected != 0;
}

}  // namespace fj
