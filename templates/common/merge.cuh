// The one operator that joins attention over two sets of keys. A sink is a set with no values.
#pragma once

#include "common/arithmetic.cuh"

namespace fj {

// out = weight_a * out_a + weight_b * out_b
struct Merged {
  float lse;
  float weight_a;
  float weight_b;
};

FJ_DEVICE Merged merge(float lse_a, float lse_b) {
  if (lse_a == -infinity() && lse_b == -infinity()) return {-infinity(), 0, 0};
  const float top = fmaxf(lse_a, lse_b);
  const float a = fast_exp2((lse_a - top) * kLog2E);
  const float b = fast_exp2((lse_b - top) * kLog2E);
  const float inverse = fast_divide(1, a + b);
  return {top + fast_log2(a + b) * kLn2, a * inverse, b * inverse};
}

}  // namespace fj
