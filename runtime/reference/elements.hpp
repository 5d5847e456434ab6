#pragma once

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstdint>
#include <limits>

#include "flashjit/tensor.hpp"
#include "support/dtype.hpp"

/// Single elements of host tensors.
namespace flashjit::detail::reference {

constexpr double kInfinity = std::numeric_limits<double>::infinity();

/// The nearest finite value of e4m3 or e5m2, ties to even. NaN stays.
double round_to_fp8(DType dtype, double x);

/// The nearest value of a float type, ties to even. Other types leave `x` as it is.
inline double round_to(DType dtype, double x) {
  if (is_fp8(dtype)) return round_to_fp8(dtype, x);
  if (dtype == fp32) return static_cast<float>(x);
  if ((dtype != fp16 && dtype != bf16) || !std::isfinite(x)) return x;
  const bool half = dtype == fp16;
  if (std::abs(x) >= (half ? 0x1.ffep15 : 0x1.ffp127)) return std::copysign(kInfinity, x);
  // Adding a number whose last bit is worth one unit of the narrow type makes the hardware round.
  const double power = std::bit_cast<double>(std::bit_cast<std::uint64_t>(x) & (0x7ffULL << 52));
  const double shifter = half ? std::max(power, 0x1p-14) * 0x1p42  //
                              : std::max(power, 0x1p-126) * 0x1p45;
  return std::copysign((std::abs(x) + shifter) - shifter, x);
}

/// Truncates and saturates; NaN gives 0.
std::int64_t to_integer(double x);

/// `offset` counts elements from `tensor.data`.
void store(const Tensor& tensor, std::int64_t offset, double x);
double load_real(const Tensor& tensor, std::int64_t offset);
std::int64_t load_integer(const Tensor& tensor, std::int64_t offset);

}  // namespace flashjit::detail::reference
