// What the code emitted for masks and score functions calls. The unit defines fj::kNumInputs first.
#pragma once

#include "common/problem.cuh"
#include "ptx/math.cuh"

namespace fj {

using Bindings = BindingsFor<kNumInputs>;

// What stays fixed while q and kv vary. The batch index and the head are global ones.
struct Context {
  const Bindings& bindings;
  int batch, head, q_len, kv_len, q_start, kv_start;
};

// Both ends are included.
template <class T>
struct Bounds {
  T min, max;
};

// Integer arithmetic. T is int or i64.

template <class T>
FJ_DEVICE T floor_remainder(T a, T b) {
  // The least number over -1 overflows, and like the divisor 0 leaves no remainder.
  const T rest = a % (b == 0 || b == -1 ? T(1) : b);
  return rest != 0 && (rest ^ b) < 0 ? rest + b : rest;
}

template <class T>
FJ_DEVICE T floor_quotient(T a, T b) {
  const T divisor = b == 0 || b == -1 ? T(1) : b;
  const T truncated = a / divisor;
  const T rest = a - truncated * divisor;
  const T quotient = truncated - (rest != 0 && (rest ^ b) < 0 ? 1 : 0);
  return b == 0 ? T(0) : b == -1 ? T(0 - u64(a)) : quotient;
}

// For a dividend that is an int and not negative. All else then depends on the divisor alone.
FJ_DEVICE int floor_quotient(u32 a, int b) {
  const u32 size = b < 0 ? 0 - u32(b) : b == 0 ? 1 : u32(b);
  return int((a + (b < 0 ? size - 1 : 0)) / size) * (b < 0 ? -1 : b == 0 ? 0 : 1);
}
FJ_DEVICE int floor_remainder(u32 a, int b) {
  return int((b == 0 ? 0 : a) - u32(floor_quotient(a, b)) * u32(b));
}

// An int is shifted only where the result fits one, so 31 does for every larger count.
template <class T>
FJ_DEVICE int shift_count(T count) {
  constexpr T kMost = 8 * sizeof(T) - 1;
  return int(count < 0 ? 0 : count > kMost ? kMost : count);
}
template <class T>
FJ_DEVICE T shift_left(T a, T count) {
  return T(u64(a) << shift_count(count));
}
template <class T>
FJ_DEVICE T shift_right(T a, T count) {
  return a >> shift_count(count);
}

// Python's % and // of floats. T is float or double.

FJ_DEVICE float truncated_remainder(float a, float b) { return fmodf(a, b); }
FJ_DEVICE double truncated_remainder(double a, double b) { return ::fmod(a, b); }
FJ_DEVICE float round_down(float x) { return floorf(x); }
FJ_DEVICE double round_down(double x) { return ::floor(x); }

template <class T>
FJ_DEVICE T real_modulo(T a, T b) {
  const T rest = truncated_remainder(a, b);
  if (rest == 0) return copysignf(0.0f, float(b));
  return (rest < 0) != (b < 0) ? exact_add(rest, b) : rest;
}

template <class T>
FJ_DEVICE T real_floor_divide(T a, T b) {
  const T rest = truncated_remainder(a, b);
  const T borrow = rest != 0 && (rest < 0) != (b < 0) ? -1.0f : 0.0f;
  const T nearly = exact_add(exact_divide(exact_add(a, -rest), b), borrow);
  if (b == 0) return exact_divide(a, b);
  if (nearly == 0) return copysignf(0.0f, float(exact_divide(a, b)));
  const T whole = round_down(nearly);
  return exact_add(nearly, -whole) > 0.5f ? exact_add(whole, T(1)) : whole;
}

// It stays finite if both are, or a product of 0 would become NaN. With a choice in it, the
// compiler would find it anew for each score.
FJ_DEVICE float joint_scale(float scale, float factor) {
  const auto is_finite = [](float x) { return fabsf(x) <= 0x1.fffffep127F; };
  const float both = exact_multiply(scale, factor);
  const bool overflows = is_finite(scale) & is_finite(factor) & !is_finite(both);
  return float_from_bits(bits_of(both) - u32{overflows});
}

// To the nearest value of a 16-bit type.
FJ_DEVICE float round_bf16(float x) { return float_from_bits(pack<FloatType::bf16>(0.0f, x)); }
FJ_DEVICE float round_fp16(float x) {
  return from_fp16(static_cast<unsigned short>(pack<FloatType::fp16>(x, 0.0f)));
}

// How an input's elements are stored, what they mean, and what is known of one without reading it.
namespace storage {

template <class StoredType, class ValueType, i64 Min, i64 Max>
struct Whole {
  using Stored = StoredType;
  using Value = ValueType;
  static FJ_DEVICE Value decode(Stored stored) { return Value(stored); }
  static FJ_DEVICE Bounds<Value> anything() { return {Value(Min), Value(Max)}; }
};

template <class StoredType, class ValueType = float>
struct Real {
  using Stored = StoredType;
  using Value = ValueType;
  static FJ_DEVICE Value decode(Stored stored) { return Value(stored); }
  static FJ_DEVICE Bounds<Value> anything() {
    const Value nan = float_from_bits(0x7fc00000u);
    return {nan, nan};
  }
};

using Boolean = Whole<unsigned char, bool, 0, 1>;
using Int8 = Whole<signed char, int, -0x80, 0x7f>;
using Uint8 = Whole<unsigned char, int, 0, 0xff>;
using Int16 = Whole<short, int, -0x8000, 0x7fff>;
using Int32 = Whole<int, int, -0x80000000LL, 0x7fffffff>;
using Int64 = Whole<i64, i64, -0x7fffffffffffffff - 1, 0x7fffffffffffffff>;
using Fp32 = Real<float>;
using Fp64 = Real<double>;
using UnroundedFp64 = Real<double, double>;
struct Fp16 : Real<unsigned short> {
  static FJ_DEVICE float decode(Stored stored) { return from_fp16(stored); }
};
struct Bf16 : Real<unsigned short> {
  static FJ_DEVICE float decode(Stored stored) { return from_bf16(stored); }
};

}  // namespace storage

// A negative index counts from the end, and one still out of range is clamped.
FJ_DEVICE u32 place_on_axis(int index, int size) {
  const u32 from_end = u32(index) + u32(size);
  const int place = int(from_end < u32(index) ? from_end : u32(index));
  const int below_end = place < size - 1 ? place : size - 1;
  return u32(below_end > 0 ? below_end : 0);
}
FJ_DEVICE u32 place_on_axis(i64 index, int size) {
  return place_on_axis(int(index) == index ? int(index) : int(index >> 63) ^ 0x7fffffff, size);
}
FJ_DEVICE u32 place_on_axis(u32 index, int size) {
  const u32 last = u32(size - 1);
  return index < last ? index : last;
}

template <class Storage>
FJ_DEVICE typename Storage::Value read_element(const InputView& input, i64 offset) {
  using Stored = typename Storage::Stored;
  return Storage::decode(load_read_only(static_cast<const Stored*>(input.data) + offset));
}

template <class... Indices>
FJ_DEVICE i64 element_offset(const InputView& input, Indices... indices) {
  i64 offset = 0;
  int axis = 0;
  ((offset += place_on_axis(indices, input.sizes[axis]) * input.strides[axis], ++axis), ...);
  return offset;
}

template <class Storage, class... Indices>
FJ_DEVICE typename Storage::Value load_element(const InputView& input, Indices... indices) {
  return read_element<Storage>(input, element_offset(input, indices...));
}

// The element's place in a contiguous tensor of the input's shape.
template <class... Indices>
FJ_DEVICE i64 element_number(const InputView& input, Indices... indices) {
  i64 number = 0;
  int axis = 0;
  ((number = number * input.sizes[axis] + place_on_axis(indices, input.sizes[axis]), ++axis), ...);
  return number;
}

// Holds the places of all indices from `first` to `last`. With both signs they reach both ends.
template <class First, class Last>
FJ_DEVICE Bounds<u32> places_on_axis(First first, Last last, int size) {
  if (first < 0 && last >= 0) return {0, u32(size - 1)};
  return {place_on_axis(first, size), place_on_axis(last, size)};
}

constexpr u32 kMaxScanElements = 1024;

// A NaN makes both bounds NaN, and no comparison changes them again.
template <class T>
FJ_DEVICE void widen_bounds(Bounds<T>& bounds, T value) {
  const bool is_nan = !(value == value);
  if (value < bounds.min || is_nan) bounds.min = value;
  if (value > bounds.max || is_nan) bounds.max = value;
}

template <class Storage, int Axis>
FJ_DEVICE void scan_axes(const InputView& input, i64 offset,
                         Bounds<typename Storage::Value>& bounds) {
  widen_bounds(bounds, read_element<Storage>(input, offset));
}

template <class Storage, int Axis, class... Rest>
FJ_DEVICE void scan_axes(const InputView& input, i64 offset,
                         Bounds<typename Storage::Value>& bounds, Bounds<u32> places,
                         Rest... rest) {
  FJ_NO_UNROLL
  for (u32 place = places.min; place <= places.max; ++place) {
    scan_axes<Storage, Axis + 1>(input, offset + place * input.strides[Axis], bounds, rest...);
  }
}

// The bounds of the elements in a box, one Bounds<u32> for each axis. A large box is not read.
template <class Storage, class... Places>
FJ_DEVICE Bounds<typename Storage::Value> scan_elements(const InputView& input, Places... places) {
  const bool too_long = ((places.max - places.min >= kMaxScanElements) || ...);
  if (too_long || (u64(places.max - places.min + 1) * ...) > kMaxScanElements) {
    return Storage::anything();
  }
  const auto corner = load_element<Storage>(input, places.min...);
  Bounds<typename Storage::Value> bounds{corner, corner};
  scan_axes<Storage, 0>(input, 0, bounds, places...);
  return bounds;
}

}  // namespace fj
