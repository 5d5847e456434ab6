// Arithmetic that maps to one instruction, and conversions between the float types.
#pragma once

#include "ptx/base.cuh"

namespace fj {

// The fast forms are good to about 2^-22 (tanh: 2^-11 at worst) and flush denormals.
FJ_DEVICE float fast_exp2(float x) {
  float y;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x));
  return y;
}
FJ_DEVICE float fast_log2(float x) {
  float y;
  asm("lg2.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x));
  return y;
}
FJ_DEVICE float fast_tanh(float x) {
  float y;
  asm("tanh.approx.f32 %0, %1;" : "=f"(y) : "f"(x));
  return y;
}
FJ_DEVICE float fast_divide(float a, float b) {
  float y;
  asm("div.full.ftz.f32 %0, %1, %2;" : "=f"(y) : "f"(a), "f"(b));
  return y;
}

// Rounded to nearest, and never contracted with a neighbouring operation.
FJ_DEVICE float exact_add(float a, float b) { return __fadd_rn(a, b); }
FJ_DEVICE float exact_multiply(float a, float b) { return __fmul_rn(a, b); }
FJ_DEVICE float exact_divide(float a, float b) { return __fdiv_rn(a, b); }
FJ_DEVICE double exact_add(double a, double b) { return __dadd_rn(a, b); }
FJ_DEVICE double exact_multiply(double a, double b) { return __dmul_rn(a, b); }
FJ_DEVICE double exact_divide(double a, double b) { return __ddiv_rn(a, b); }

// These truncate, saturate, and turn NaN into 0.
FJ_DEVICE i64 to_int64(float x) { return x == x ? __float2ll_rz(x) : 0; }
FJ_DEVICE i64 to_int64(double x) { return x == x ? __double2ll_rz(x) : 0; }

FJ_DEVICE float float_from_bits(u32 bits) { return __uint_as_float(bits); }
FJ_DEVICE double double_from_bits(u64 bits) { return __longlong_as_double(i64(bits)); }
FJ_DEVICE u32 bits_of(float x) { return __float_as_uint(x); }

FJ_DEVICE float from_bf16(unsigned short bits) { return float_from_bits(u32{bits} << 16); }
FJ_DEVICE float from_fp16(unsigned short bits) {
  float y;
  asm("cvt.f32.f16 %0, %1;" : "=f"(y) : "h"(bits));
  return y;
}

// Two 16-bit numbers, rounded to nearest, in one register.
template <FloatType Type>
FJ_DEVICE u32 pack(float low, float high) {
  u32 pair;
  if constexpr (Type == FloatType::bf16) {
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  } else {
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  }
  return pair;
}

FJ_DEVICE u32 multiply_fp16_pairs(u32 a, u32 b) {
  u32 product;
  asm("mul.f16x2 %0, %1, %2;" : "=r"(product) : "r"(a), "r"(b));
  return product;
}

// Of two unsigned 16-bit integers in each word. Only since sm_90, where two of these are one
// instruction.
FJ_DEVICE u32 max_of_halves(u32 a, u32 b) {
  u32 most;
  asm("max.u16x2 %0, %1, %2;" : "=r"(most) : "r"(a), "r"(b));
  return most;
}

// Two fp8 numbers, rounded to nearest and saturated; the first is the low byte.
template <FloatType Type>
FJ_DEVICE unsigned short pack_fp8(float low, float high) {
  unsigned short pair;
  if constexpr (Type == FloatType::e4m3) {
    asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(pair) : "f"(high), "f"(low));
  } else {
    asm("cvt.rn.satfinite.e5m2x2.f32 %0, %1, %2;" : "=h"(pair) : "f"(high), "f"(low));
  }
  return pair;
}

// Two fp8 numbers as two fp16 ones, which is exact.
template <FloatType Type>
FJ_DEVICE u32 widen_fp8(unsigned short pair) {
  u32 wide;
  if constexpr (Type == FloatType::e4m3) {
    asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(wide) : "h"(pair));
  } else {
    asm("cvt.rn.f16x2.e5m2x2 %0, %1;" : "=r"(wide) : "h"(pair));
  }
  return wide;
}

// Each hexadecimal digit of `places`, from 0 to 7, names the byte of the two words that goes there.
FJ_DEVICE u32 pick_bytes(u32 low, u32 high, u32 places) {
  u32 picked;
  asm("prmt.b32 %0, %1, %2, %3;" : "=r"(picked) : "r"(low), "r"(high), "r"(places));
  return picked;
}

// -1 if no bit is set.
FJ_DEVICE int lowest_bit(u32 bits) { return __ffs(static_cast<int>(bits)) - 1; }
FJ_DEVICE int count_bits(u32 bits) { return __popc(bits); }

// For memory that nothing writes while the kernel runs: such loads can be shared and hoisted.
template <class T>
FJ_DEVICE T load_read_only(const T* address) {
  return __ldg(address);
}

}  // namespace fj
