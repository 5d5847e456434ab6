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
                     : pack<FloatType::bf16>(from_16_bits(FloatType::fp16, pair),
                                             from_16_bits(FloatType::fp16, pair >> 16));
  }
  return wide;
}

// All assistant warps call. Eight neighbouring lanes take the same columns of eight rows, which the
// swizzle puts in different banks, so each thread keeps its place in the pattern from row to row.
template <class Wide, class Narrow>
FJ_DEVICE void widen_tile(Wide& target, const Narrow& source, int warp) {
  constexpr int kRowsAtOnce = 8 * Config::kWideningWarps;
  constexpr int kChunks = Narrow::kRowBytes / 16;
  constexpr int kTurnBytes = kRowsAtOnce * kAtomRowBytes;
  constexpr int kTurns = Narrow::kRows / kRowsAtOnce;
  constexpr int kLoads = (kChunks + 3) / 4 * kTurns;
  // Shared memory answers slowly, so as many loads are in flight as the registers allow.
  constexpr int kAhead = Config::kWideningWarps > 2 ? 7 : Config::kProducerRegisters > 32 ? 4 : 2;
  static_assert(Narrow::kRows % kRowsAtOnce == 0);
  const u32 row = warp * 8 + lane_index() % 8;
  const u32 chunk = lane_index() / 8;
  const u32 from = opaque(source.chunk_address(row, chunk));
  const u32 to = opaque(target.chunk_address(row, 2 * chunk));
  const auto exists = [&](int load) {
    return kChunks % 4 == 0 || load / kTurns * 4 + chunk < kChunks;
  };

  u32 words[kLoads][4];
  FJ_UNROLL
  for (int i = 0; i < kLoads + kAhead; ++i) {
    if (const int load = i - kAhead; load >= 0 && exists(load)) {
      const u32 offset = load / kTurns * Wide::kAtomBytes + load % kTurns * kTurnBytes;
      store_shared(to + offset,
                   widen<Narrow::kType, Wide::kType>(words[load][0], words[load][1]).at);
      store_shared((to ^ 16) + offset,
                   widen<Narrow::kType, Wide::kType>(words[load][2], words[load][3]).at);
    }
    if (i < kLoads) {
      const int half_atom = i / kTurns;
      load_shared(words[i], (from ^ half_atom % 2 * 64) + half_atom / 2 * Narrow::kAtomBytes +
                                i % kTurns * kTurnBytes);
    }
  }
}

}  // namespace fj
