#include "runtime/reference/elements.hpp"

#include <cstring>
#include <numbers>
#include <vector>

#include "flashjit/check.hpp"
#include "support/fail.hpp"
#include "support/fork.hpp"

namespace flashjit::detail::reference {
namespace {

template <class T>
T get(const Tensor& tensor, std::int64_t offset) {
  T value;
  std::memcpy(&value, static_cast<const char*>(tensor.data) + offset * std::int64_t{sizeof(T)},
              sizeof(T));
  return value;
}

template <class T, class Value>
void put(const Tensor& tensor, std::int64_t offset, Value value) {
  const auto stored = static_cast<T>(value);
  std::memcpy(static_cast<char*>(tensor.data) + offset * std::int64_t{sizeof(T)}, &stored,
              sizeof(T));
}

// An fp16's bits, moved into a float, are its value times 2^-112, subnormal or not.
double decode_fp16(std::uint32_t bits) {
  const std::uint32_t moved = (bits & 0x8000U) << 16 | (bits & 0x7fffU) << 13;
  if ((bits & 0x7c00U) == 0x7c00U) return std::bit_cast<float>(moved | 0x7f800000U);
  return static_cast<double>(std::bit_cast<float>(moved)) * 0x1p112;
}

std::uint32_t encode_fp16(double x) {
  const auto moved = std::bit_cast<std::uint32_t>(static_cast<float>(round_to(fp16, x) * 0x1p-112));
  return (moved >> 16 & 0x8000U) | (moved >> 13 & 0x7fffU);
}

std::uint32_t encode_bf16(double x) {
  return std::bit_cast<std::uint32_t>(static_cast<float>(round_to(bf16, x))) >> 16;
}

double decode_fp8(DType dtype, std::uint32_t bits) {
  if (dtype == e5m2) return decode_fp16(bits << 8);
  if ((bits & 0x7fU) == 0x7fU) return std::nan("");
  const std::uint32_t moved = (bits & 0x80U) << 24 | (bits & 0x7fU) << 20;
  return static_cast<double>(std::bit_cast<float>(moved)) * 0x1p120;
}

std::uint32_t encode_fp8(DType dtype, double x) {
  if (std::isnan(x)) return 0x7f;
  const double rounded = round_to_fp8(dtype, x);
  if (dtype == e5m2) return encode_fp16(rounded) >> 8;
  const auto moved = std::bit_cast<std::uint32_t>(static_cast<float>(rounded * 0x1p-120));
  return (moved >> 24 & 0x80U) | (moved >> 20 & 0x7fU);
}

/// Calls `visit` with the offset of each element, last axis fastest.
template <class Visit>
void for_each_offset(const Tensor& tensor, Visit visit) {
  std::array<std::int64_t, Tensor::kMaxRank> index{};
  std::int64_t offset = 0;
  for (std::int64_t left = tensor.num_elements(); left > 0; --left) {
    visit(offset);
    for (int axis = tensor.rank - 1; axis >= 0; --axis) {
      offset += tensor.strides[axis];
      if (++index[axis] < tensor.shape[axis]) break;
      offset -= tensor.strides[axis] * tensor.shape[axis];
      index[axis] = 0;
    }
  }
}

// SplitMix64: unlike the standard distributions, the same with every standard library.
std::uint64_t next_random(std::uint64_t& state) {
  std::uint64_t x = state += 0x9e3779b97f4a7c15;
  x = (x ^ x >> 30) * 0xbf58476d1ce4e5b9;
  x = (x ^ x >> 27) * 0x94d049bb133111eb;
  return x ^ x >> 31;
}

// Drawing from a table is ten times as fast as a transform for each of a billion elements.
const std::vector<double>& normal_samples() {
  return once([] {
    std::uint64_t state = 0;
    const auto uniform = [&] {
      return static_cast<double>((next_random(state) >> 11) + 1) * 0x1p-53;
    };
    std::vector<double> table(1 << 15);
    for (double& sample : table) {
      const double radius = std::sqrt(-2 * std::log(uniform()));
      sample = radius * std::cos(2 * std::numbers::pi * uniform());
    }
    return table;
  });
}

}  // namespace

double round_to_fp8(DType dtype, double x) {
  if (std::isnan(x)) return x;
  const bool narrow = dtype == e4m3;
  const double magnitude = std::min(std::abs(x), narrow ? 448.0 : 57344.0);
  const int exponent = std::ilogb(std::max(magnitude, narrow ? 0x1p-6 : 0x1p-14));
  const double unit = std::ldexp(1, exponent - (narrow ? 3 : 2));
  return std::copysign(std::nearbyint(magnitude / unit) * unit, x);
}

void store(const Tensor& tensor, std::int64_t offset, double x) {
  switch (tensor.dtype) {
    case DType::boolean: put<std::uint8_t>(tensor, offset, x != 0); break;
    case DType::int8:
    case DType::uint8: put<std::uint8_t>(tensor, offset, to_integer(x)); break;
    case DType::int16: put<std::int16_t>(tensor, offset, to_integer(x)); break;
    case DType::int32: put<std::int32_t>(tensor, offset, to_integer(x)); break;
    case DType::int64: put<std::int64_t>(tensor, offset, to_integer(x)); break;
    case DType::fp16: put<std::uint16_t>(tensor, offset, encode_fp16(x)); break;
    case DType::bf16: put<std::uint16_t>(tensor, offset, encode_bf16(x)); break;
    case DType::e4m3:
    case DType::e5m2: put<std::uint8_t>(tensor, offset, encode_fp8(tensor.dtype, x)); break;
    case DType::fp32: put<float>(tensor, offset, x); break;
    case DType::fp64: put<double>(tensor, offset, x); break;
  }
}

std::int64_t to_integer(double x) {
  if (std::isnan(x)) return 0;
  if (x >= 0x1p63) return std::numeric_limits<std::int64_t>::max();
  return static_cast<std::int64_t>(std::max(x, -0x1p63));
}

double load_real(const Tensor& tensor, std::int64_t offset) {
  switch (tensor.dtype) {
    case DType::fp16: return decode_fp16(get<std::uint16_t>(tensor, offset));
    case DType::bf16:
      return std::bit_cast<float>(std::uint32_t{get<std::uint16_t>(tensor, offset)} << 16);
    case DType::e4m3:
    case DType::e5m2: return decode_fp8(tensor.dtype, get<std::uint8_t>(tensor, offset));
    case DType::fp32: return get<float>(tensor, offset);
    case DType::fp64: return get<double>(tensor, offset);
    default: return static_cast<double>(load_integer(tensor, offset));
  }
}

std::int64_t load_integer(const Tensor& tensor, std::int64_t offset) {
  switch (tensor.dtype) {
    case DType::boolean: return get<std::uint8_t>(tensor, offset) != 0 ? 1 : 0;
    case DType::int8: return get<std::int8_t>(tensor, offset);
    case DType::uint8: return get<std::uint8_t>(tensor, offset);
    case DType::int16: return get<std::int16_t>(tensor, offset);
    case DType::int32: return get<std::int32_t>(tensor, offset);
    case DType::int64: return get<std::int64_t>(tensor, offset);
    default: fail("expected a tensor of integers, but its type is {}", name_of(tensor.dtype));
  }
}

}  // namespace flashjit::detail::reference

namespace flashjit::check {

using namespace detail::reference;

std::vector<double> read(const Tensor& tensor) {
  std::vector<double> values;
  values.reserve(tensor.num_elements());
  for_each_offset(tensor, [&](std::int64_t at) { values.push_back(load_real(tensor, at)); });
  return values;
}

void write(std::span<const double> values, const Tensor& tensor) {
  if (std::ssize(values) != tensor.num_elements()) {
    detail::fail("write: {} values for a tensor of {} elements", values.size(),
                 tensor.num_elements());
  }
  auto next = values.begin();
  for_each_offset(tensor, [&](std::int64_t at) { store(tensor, at, *next++); });
}

void fill_normal(const Tensor& tensor, std::uint64_t seed, double deviation) {
  const std::vector<double>& samples = normal_samples();
  std::uint64_t state = next_random(seed);
  const std::int64_t choices = 2 * std::ssize(samples);
  const auto draw = [&] {
    const std::uint64_t bits = next_random(state);
    return static_cast<std::int64_t>(2 * (bits & (samples.size() - 1)) + (bits >> 63));
  };
  const auto value_of = [&](std::int64_t choice) {
    return static_cast<double>(1 - 2 * (choice & 1)) * deviation * samples[choice >> 1];
  };
  if (tensor.num_elements() < choices || size_of(tensor.dtype) > 2) {
    for_each_offset(tensor, [&](std::int64_t at) { store(tensor, at, value_of(draw())); });
    return;
  }
  // Rounding to a narrow type takes longer than all the rest, so each choice is rounded once.
  std::vector<std::uint16_t> rounded(choices);
  const Tensor table(rounded.data(), tensor.dtype, {choices});
  for (std::int64_t choice = 0; choice < choices; ++choice) store(table, choice, value_of(choice));
  const auto copy = [&]<class Bits>(Bits) {
    for_each_offset(tensor,
                    [&](std::int64_t at) { put<Bits>(tensor, at, get<Bits>(table, draw())); });
  };
  size_of(tensor.dtype) == 1 ? copy(std::uint8_t{}) : copy(std::uint16_t{});
}

}  // namespace flashjit::check
