// Turns fp8 into the 16-bit operands that a product with 16-bit weights or queries needs. Every fp8
// number is an fp16 and a bf16 number too, so nothing is rounded.
#pragma once

#include "hopper/tile.cuh"

namespace fj {

// Eight numbers.
template <FloatType From, FloatType To>
FJ_DEVICE Words4 widen(u32 low, u32 high) {
  Words4 wide;
  FJ_UNROLL
  for (int i = 0; i < 4; ++i) {
    const u32 pair =
        widen_fp8<From>(static_cast<unsigned short>((i < 2 ? low : high) >> i % 2 * 16));
    wide.at[i] = To == FloatType::fp16
                     ? pair
                     : bits_of(from_16_bits(FloatType::fp16, pair)) >> 16 |
                           bits_of(from_16_bits(FloatType::fp16, pair >> 16)) & 0xffff0000U;
  }
  return wide;
}

// All assistant warps call. Eight neighbouring lanes take the same columns of eight rows, which the
// swizzle puts in different banks, so each thread keeps its place in the pattern from row to row.
template <class Wide, class Narrow>
FJ_DEVICE void widen_tile(Wide& target, const Narrow& source, int warp) {
  constexpr int kRowsAtOnce = 8 * Config::kAssistantWarps;
  constexpr int kChunks = Narrow::kRowBytes / 16;
  // As many loads in flight as the registers allow.
  constexpr int kTurns = Narrow::kRows / kRowsAtOnce;
  constexpr int kBatch = Config::kAssistantWarps > 2 && kTurns % 4 == 0 ? 4
                         : kTurns % 2 == 0                              ? 2
                                                                        : 1;
  static_assert(Narrow::kRows % kRowsAtOnce == 0);
  const u32 row = warp * 8 + lane_index() % 8;
  FJ_NO_UNROLL
  for (u32 chunk = lane_index() / 8; chunk < kChunks; chunk += 4) {
    const u32 from = source.chunk_address(row, chunk);
    const u32 to = target.chunk_address(row, 2 * chunk);
    FJ_UNROLL
    for (int first = 0; first < kTurns; first += kBatch) {
      constexpr int kTurnBytes = kRowsAtOnce * kSlabRowBytes;
      u32 words[kBatch][4];
      FJ_UNROLL
      for (int i = 0; i < kBatch; ++i) load_shared(words[i], from + (first + i) * kTurnBytes);
      FJ_UNROLL
      for (int i = 0; i < 2 * kBatch; ++i) {
        const u32* half = words[i / 2] + i % 2 * 2;
        store_shared((to ^ i % 2 * 16) + (first + i / 2) * kTurnBytes,
                     widen<Narrow::kType, Wide::kType>(half[0], half[1]).at);
      }
    }
  }
}

}  // namespace fj
