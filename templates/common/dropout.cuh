// Dropout's generator: a hash of the seed, the offset and a weight's global position, so that every
// pass, tiling and back end drops the same weights.
#pragma once

#include "ptx/math.cuh"

namespace fj {

class DropoutPattern {
 public:
  FJ_DEVICE void seed(const Dropout& dropout, int batch, int head) {
    q_key_ = 0x243f6a88U;
    kv_key_ = 0x85a308d3U;
    FJ_UNROLL
    for (int i = 0; i < 2; ++i) {
      const u64 word = load_read_only(dropout.seed + i);
      absorb(static_cast<u32>(word));
      absorb(static_cast<u32>(word >> 32));
    }
    absorb(static_cast<u32>(batch));
    absorb(static_cast<u32>(head));
  }

  // The inner mixes are shared by a row or a column, which leaves one for each weight.
  FJ_DEVICE bool keeps(const Dropout& dropout, int q, int kv) const {
    return mix(mix(static_cast<u32>(q) + q_key_) + mix(static_cast<u32>(kv) ^ kv_key_)) >=
           dropout.threshold;
  }

 private:
  // The constants are those of Chris Wellons' lowbias32.
  static FJ_DEVICE u32 mix(u32 x) {
    x = (x ^ x >> 16) * 0x7feb352dU;
    x = (x ^ x >> 15) * 0x846ca68bU;
    return x ^ x >> 16;
  }

  FJ_DEVICE void absorb(u32 word) {
    q_key_ = mix(q_key_ ^ word);
    kv_key_ = mix(kv_key_ + q_key_);
  }

  u32 q_key_;
  u32 kv_key_;
};

}  // namespace fj
