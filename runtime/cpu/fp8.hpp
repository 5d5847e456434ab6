#pragma once

#include <algorithm>
#include <array>
#include <cmath>
#include <cstdint>
#include <limits>

#include "runtime/cpu/kernels.hpp"
#include "support/fork.hpp"

namespace flashjit::detail::cpu {

/// Conversions of e4m3 or e5m2, as the GPU makes them. `widen` and `narrow` are each a
/// TileKernels::Convert.
template <fj::FloatType Type>
class Fp8 {
 public:
  static void widen(const void* source, Index source_stride, void* target, Index target_stride,
                    Index rows, Index width) {
    const std::array<float, 256>& values = once([] {
      std::array<float, 256> all{};
      for (int code = 0; code < kSign; ++code) {
        all[code] = decode(code);
        all[code | kSign] = -all[code];
      }
      return all;
    });
    for (Index row = 0; row < rows; ++row) {
      const auto* codes = static_cast<const std::uint8_t*>(source) + row * source_stride;
      std::transform(codes, codes + width, static_cast<float*>(target) + row * target_stride,
                     [&](std::uint8_t code) { return values[code]; });
    }
  }

  static void narrow(const void* source, Index source_stride, void* target, Index target_stride,
                     Index rows, Index width) {
    for (Index row = 0; row < rows; ++row) {
      const float* numbers = static_cast<const float*>(source) + row * source_stride;
      std::transform(numbers, numbers + width,
                     static_cast<std::uint8_t*>(target) + row * target_stride, encode);
    }
  }

 private:
  static constexpr bool kHasInfinity = Type == fj::FloatType::e5m2;
  static constexpr int kFractionBits = kHasInfinity ? 2 : 3;
  static constexpr int kMinExponent = kHasInfinity ? -14 : -6;
  static constexpr int kLargest = kHasInfinity ? 0x7b : 0x7e;
  static constexpr int kNan = 0x7f;
  static constexpr int kSign = 0x80;

  static float decode(int code) {
    if (kHasInfinity && code == kLargest + 1) return std::numeric_limits<float>::infinity();
    if (code > kLargest) return std::numeric_limits<float>::quiet_NaN();
    const int binade = std::max((code >> kFractionBits) - 1, 0);
    return std::ldexp(static_cast<float>(code - (binade << kFractionBits)),
                      binade + kMinExponent - kFractionBits);
  }

  /// To nearest, ties to even; what is too large, infinity included, becomes the largest number.
  static std::uint8_t encode(float x) {
    if (std::isnan(x)) return kNan;
    const float size = std::min(std::abs(x), decode(kLargest));
    const int exponent = size == 0 ? kMinExponent : std::max(std::ilogb(size), kMinExponent);
    const auto steps = static_cast<int>(std::nearbyint(std::ldexp(size, kFractionBits - exponent)));
    return (std::signbit(x) ? kSign : 0) | (((exponent - kMinExponent) << kFractionBits) + steps);
  }
};

}  // namespace flashjit::detail::cpu
