#pragma once

#include "ptx/base.cuh"

namespace fj {

FJ_DEVICE void sync_warp() { harness::exchange("sync_warp", 0); }

template <class T>
FJ_DEVICE T shuffle(T value, int source_lane) {
  static_assert(sizeof(T) <= sizeof(u64));
  u64 bits = 0;
  __builtin_memcpy(&bits, &value, sizeof(T));
  bits = harness::value_of(harness::exchange("shuffle", bits), source_lane & 31);
  __builtin_memcpy(&value, &bits, sizeof(T));
  return value;
}
template <class T>
FJ_DEVICE T shuffle_xor(T value, int lane_bits) {
  return shuffle(value, thread_index() ^ lane_bits);
}

FJ_DEVICE int warp_sum(int value) {
  const u64* values = harness::exchange("warp_sum", static_cast<u32>(value));
  u32 sum = 0;
  for (int lane = 0; lane < 32; ++lane) sum += static_cast<u32>(harness::value_of(values, lane));
  return static_cast<int>(sum);
}

FJ_DEVICE u32 warp_max(u32 value) {
  const u64* values = harness::exchange("warp_max", value);
  for (int lane = 0; lane < 32; ++lane) {
    const auto other = static_cast<u32>(harness::value_of(values, lane));
    value = other > value ? other : value;
  }
  return value;
}
FJ_DEVICE u32 warp_min(u32 value) { return ~warp_max(~value); }

FJ_DEVICE u32 ballot(bool vote) {
  const u64* votes = harness::exchange("ballot", vote);
  u32 bits = 0;
  for (int lane = 0; lane < 32; ++lane)
    bits |= static_cast<u32>(harness::value_of(votes, lane)) << lane;
  return bits;
}
FJ_DEVICE bool any_lane(bool vote) { return ballot(vote) != 0; }

FJ_DEVICE bool elect_one() {
  harness::exchange("elect_one", 0);
  return thread_index() % 32 == 0;
}

}  // namespace fj
