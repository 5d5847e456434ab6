// Sums that do not depend on their order: each term is split among integers 32 bits apart, whose
// additions are exact. They resolve 2^-72, and have room for 2^32 terms.
#pragma once

#include "common/parameters.cuh"
#include "ptx/math.cuh"
#include "ptx/memory.cuh"

namespace fj {

constexpr float kTopLimbUnit = 0x1p-8F;
constexpr float kLimbRatio = 0x1p32F;

FJ_DEVICE void add_to_limbs(const InputGradient& gradient, i64 element, float term) {
  // Infinities and NaNs sum alike in any order too.
  if (!(fabsf(term) < 0x1p40F)) return reduce_add(gradient.values + element, term);
  float rest = term * (1 / kTopLimbUnit);
  FJ_UNROLL
  for (int limb = 0; limb < kLimbs; ++limb) {
    const float whole = rintf(rest);
    if (whole != 0) atomic_add(gradient.limbs + element * kLimbs + limb, to_int64(whole));
    rest = (rest - whole) * kLimbRatio;
  }
}

FJ_DEVICE float sum_of_limbs(const InputGradient& gradient, i64 element) {
  double sum = 0;
  FJ_UNROLL
  for (int limb = kLimbs - 1; limb >= 0; --limb) {
    sum = sum / kLimbRatio +
          static_cast<double>(static_cast<i64>(gradient.limbs[element * kLimbs + limb]));
  }
  return static_cast<float>(sum * kTopLimbUnit);
}

}  // namespace fj
