// How both passes take exp(score - top), where `top` is a row's maximum or its log-sum-exp.
//
// With Config::kFoldsExponent one multiply-add gives the exponent from the product or the score.
// Its origin is then `top` in base 2, which is rounded. Where that would show, the row's scores are
// shifted by `top` beforehand, and the origin is a zero that is marked by its sign.
#pragma once

#include "common/arithmetic.cuh"

namespace fj {

FJ_DEVICE bool is_large(float top) { return is_finite_from(large_lse(Config::kWeightType), top); }

FJ_DEVICE float origin_of(float top) {
  return !Config::kFoldsExponent ? top : is_large(top) ? -0.0F : exact_multiply(top, kLog2E);
}

FJ_DEVICE bool is_large_origin(float origin) {
  return Config::kFoldsExponent ? bits_of(origin) == bits_of(-0.0F) : is_large(origin);
}

// `factor` takes a product to base 2. Without folding, `x` is the score and `factor` is not used.
FJ_DEVICE float unnormalised_weight(float x, float factor, float origin) {
  return fast_exp2(Config::kFoldsExponent ? fmaf(x, factor, -origin)
                                          : exact_add(x, -origin) * kLog2E);
}

}  // namespace fj
