// Conversions to and from fp8, by one instruction since sm_89 and by integer arithmetic before.
#pragma once

#include "ptx/math.cuh"

namespace fj {

constexpr bool kConvertsFp8 = kCapability >= 89;

template <FloatType Type>
FJ_DEVICE u32 widen_by_arithmetic(unsigned short pair) {
  const u32 high_bytes = pick_bytes(pair, 0, 0x1404);
  if (Type == FloatType::e5m2) return high_bytes;
  // The exponent has a bit less. Only NaN's magnitude carries into that bit.
  const u32 magnitudes = high_bytes >> 1 & 0x3f803f80;
  const u32 nans = (magnitudes + 0x00800080) & 0x40004000;
  constexpr u32 kBiasRatio = 0x5c005c00;  // 256
  return multiply_fp16_pairs((high_bytes & 0x80008000) | magnitudes | nans, kBiasRatio);
}

// Two fp8 numbers as two fp16 ones, which is exact.
template <FloatType Type>
FJ_DEVICE u32 from_fp8(unsigned short pair) {
  if constexpr (kConvertsFp8) {
    return widen_fp8<Type>(pair);
  } else {
    return widen_by_arithmetic<Type>(pair);
  }
}

template <FloatType Type>
FJ_DEVICE u32 fp8_bits(float x) {
  constexpr bool kE4m3 = Type == FloatType::e4m3;
  constexpr int kMantissaBits = kE4m3 ? 3 : 2;
  constexpr u32 kLeastExponent = kE4m3 ? 121 : 113;  // of a normal number, as fp32 counts it
  if (x != x) return 0x7f;
  const float magnitude = fminf(fabsf(x), kE4m3 ? 448 : 57344);
  const u32 own_exponent = bits_of(magnitude) >> 23;
  const u32 exponent = own_exponent < kLeastExponent ? kLeastExponent : own_exponent;
  // Adding a number whose last place is the result's does the rounding, and leaves the significand.
  const u32 shifter = (exponent + 23 - kMantissaBits) << 23;
  const u32 significand = bits_of(exact_add(magnitude, float_from_bits(shifter))) - shifter;
  return (bits_of(x) >> 24 & 0x80) | (((exponent - kLeastExponent) << kMantissaBits) + significand);
}

// Rounded to nearest and saturated; the first is the low byte.
template <FloatType Type>
FJ_DEVICE unsigned short to_fp8(float low, float high) {
  if constexpr (kConvertsFp8) {
    return pack_fp8<Type>(low, high);
  } else {
    return static_cast<unsigned short>(fp8_bits<Type>(low) | fp8_bits<Type>(high) << 8);
  }
}

}  // namespace fj
