// Sums that do not depend on their order: each term is split among integers 32 bits apart, whose
// additions are exact. They resolve 2^-72, and have room for 2^32 terms.
#pragma once

#include "common/parameters.cuh"
#include "ptx/math.cuh"
#include "ptx/memory.cuh"

namespace fj {

constexpr float kTopWordUnit = 0x1p-8F;
constexpr float kWordRatio = 0x1p32F;

FJ_DEVICE void add_fixed_point(const InputGradient& gradient, i64 element, float term) {
  // Infinities and NaNs sum alike in any order too.
  if (!(fabsf(term) < 0x1p40F)) return reduce_add(gradient.values + element, term);
  float rest = term * (1 / kTopWordUnit);
  FJ_UNROLL
  for (int word = 0; word < kFixedPointWords; ++word) {
    const float whole = rintf(rest);
    if (whole != 0)
      atomic_add(gradient.fixed_point + element * kFixedPointWords + word, to_int64(whole));
    rest = (rest - whole) * kWordRatio;
  }
}

FJ_DEVICE float fixed_point_sum(const InputGradient& gradient, i64 element) {
  double sum = 0;
  FJ_UNROLL
  for (int word = kFixedPointWords - 1; word >= 0; --word) {
    sum = sum / kWordRatio + static_cast<double>(static_cast<i64>(
                                 gradient.fixed_point[element * kFixedPointWords + word]));
  }
  return static_cast<float>(sum * kTopWordUnit);
}

}  // namespace fj
