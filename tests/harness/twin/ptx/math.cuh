#pragma once

#include "ptx/base.cuh"

namespace fj {

FJ_DEVICE float float_from_bits(u32 bits) { return __builtin_bit_cast(float, bits); }
FJ_DEVICE double double_from_bits(u64 bits) { return __builtin_bit_cast(double, bits); }
FJ_DEVICE u32 bits_of(float x) { return __builtin_bit_cast(u32, x); }

namespace harness {

inline float flush(float x) { return fabsf(x) < 0x1p-126F ? copysignf(0, x) : x; }

inline u32 round_to_bf16(float x) {
  const u32 bits = bits_of(x);
  return x != x ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

inline u32 round_to_fp16(float x) {
  if (x != x) return 0x7fff;
  const u32 sign = bits_of(x) >> 16 & 0x8000;
  const float magnitude = fabsf(x);
  if (magnitude >= 65520) return sign | 0x7c00;
  // Next to 0.5, a float's last place is that of a subnormal half.
  if (magnitude < 0x1p-14F) return sign | (bits_of(magnitude + 0.5F) - bits_of(0.5F));
  const u32 bits = bits_of(magnitude) - (112U << 23);
  return sign | (bits + 0xfff + (bits >> 13 & 1)) >> 13;
}

// Saturates, infinities too.
inline u32 round_to_fp8(float x, FloatType type) {
  if (x != x) return 0x7f;
  const bool e4m3 = type == FloatType::e4m3;
  const u32 dropped = e4m3 ? 20 : 21;
  const u32 sign = bits_of(x) >> 24 & 0x80;
  const float magnitude = fminf(fabsf(x), e4m3 ? 448 : 57344);
  if (magnitude < (e4m3 ? 0x1p-6F : 0x1p-14F)) {
    const float shifter = e4m3 ? 0x1p14F : 0x1p7F;  // its last place is that of a subnormal
    return sign | (bits_of(magnitude + shifter) - bits_of(shifter));
  }
  const u32 bits = bits_of(magnitude) - ((e4m3 ? 120U : 112U) << 23);
  return sign | (bits + (1U << (dropped - 1)) - 1 + (bits >> dropped & 1)) >> dropped;
}

template <class Integer>
Integer saturate(double x) {
  constexpr Integer kGreatest = static_cast<Integer>(~u64{0} >> (65 - 8 * sizeof(Integer)));
  constexpr auto kLimit = static_cast<double>(kGreatest);
  if (x != x) return 0;
  return x >= kLimit ? kGreatest : x <= -kLimit ? -kGreatest - 1 : static_cast<Integer>(x);
}

}  // namespace harness

FJ_DEVICE float fast_exp2(float x) { return x < -126 ? 0 : exp2f(x); }
FJ_DEVICE float fast_log2(float x) { return log2f(harness::flush(x)); }
FJ_DEVICE float fast_tanh(float x) { return tanhf(x); }
FJ_DEVICE float fast_divide(float a, float b) {
  return harness::flush(harness::flush(a) / harness::flush(b));
}

FJ_DEVICE float exact_add(float a, float b) { return a + b; }
FJ_DEVICE float exact_multiply(float a, float b) { return a * b; }
FJ_DEVICE float exact_divide(float a, float b) { return a / b; }
FJ_DEVICE double exact_add(double a, double b) { return a + b; }
FJ_DEVICE double exact_multiply(double a, double b) { return a * b; }
FJ_DEVICE double exact_divide(double a, double b) { return a / b; }

FJ_DEVICE i64 to_int64(float x) { return harness::saturate<i64>(x); }
FJ_DEVICE i64 to_int64(double x) { return harness::saturate<i64>(x); }

FJ_DEVICE float from_bf16(unsigned short bits) { return float_from_bits(u32{bits} << 16); }
FJ_DEVICE float from_fp16(unsigned short bits) { return harness::half_to_float(bits); }

template <FloatType Type>
FJ_DEVICE u32 pack(float low, float high) {
  if constexpr (Type == FloatType::bf16) {
    return harness::round_to_bf16(low) | harness::round_to_bf16(high) << 16;
  } else {
    return harness::round_to_fp16(low) | harness::round_to_fp16(high) << 16;
  }
}

FJ_DEVICE u32 multiply_fp16_pairs(u32 a, u32 b) {
  return pack<FloatType::fp16>(from_fp16(a) * from_fp16(b),
                               from_fp16(a >> 16) * from_fp16(b >> 16));
}

FJ_DEVICE u32 max_of_halves(u32 a, u32 b) {
  return (a > b ? a : b) >> 16 << 16 | (a << 16 > b << 16 ? a : b) << 16 >> 16;
}

template <FloatType Type>
FJ_DEVICE unsigned short pack_fp8(float low, float high) {
  return harness::round_to_fp8(low, Type) | harness::round_to_fp8(high, Type) << 8;
}

template <FloatType Type>
FJ_DEVICE u32 widen_fp8(unsigned short pair) {
  return harness::fp8_to_half(pair & 0xff, Type) | harness::fp8_to_half(pair >> 8, Type) << 16;
}

FJ_DEVICE u32 pick_bytes(u32 low, u32 high, u32 places) {
  const u64 bytes = u64{high} << 32 | low;
  u32 picked = 0;
  for (int i = 0; i < 4; ++i) picked |= (bytes >> (places >> 4 * i & 7) * 8 & 0xff) << 8 * i;
  return picked;
}

FJ_DEVICE int lowest_bit(u32 bits) { return __builtin_ffs(static_cast<int>(bits)) - 1; }
FJ_DEVICE int count_bits(u32 bits) { return __builtin_popcount(bits); }

template <class T>
FJ_DEVICE T load_read_only(const T* address) {
  harness::check_global(address, sizeof(T), "reads");
  return *address;
}

}  // namespace fj
