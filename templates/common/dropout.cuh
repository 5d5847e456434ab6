// Dropout's generator: a hash of the seed, the offset and a weight's global position, so that every
// pass, tiling and back end drops the same weights. The host includes this file too.
#pragma once

#include "common/problem.cuh"

namespace fj {

// Those of Chris Wellons' lowbias32.
constexpr u32 kFirstMixFactor = 0x7feb352dU;
constexpr u32 kSecondMixFactor = 0x846ca68bU;

struct DropoutPattern {
  u32 q_key;
  u32 kv_key;

  constexpr void seed(const Dropout& dropout, int batch, int head) {
    q_key = 0x243f6a88U;
    kv_key = 0x85a308d3U;
    for (int i = 0; i < 2; ++i) {
      const u64 word = dropout.seed[i];
      absorb(static_cast<u32>(word));
      absorb(static_cast<u32>(word >> 32));
    }
    absorb(static_cast<u32>(batch));
    absorb(static_cast<u32>(head));
  }

  // A weight's number is the product of two odd hashes, so it costs a single multiplication. It is
  // uniform among the odd numbers, and those of any three weights are independent.
  [[nodiscard]] constexpr u32 of_query(int q) const { return mix(static_cast<u32>(q) + q_key) | 1; }
  [[nodiscard]] constexpr u32 of_key(int kv) const {
    return mix(static_cast<u32>(kv) ^ kv_key) | 1;
  }

 private:
  static constexpr u32 mix(u32 x) {
    x = (x ^ x >> 16) * kFirstMixFactor;
    x = (x ^ x >> 15) * kSecondMixFactor;
    return x ^ x >> 16;
  }

  constexpr void absorb(u32 word) {
    q_key = mix(q_key ^ word);
    kv_key = mix(kv_key + q_key);
  }
};

}  // namespace fj
