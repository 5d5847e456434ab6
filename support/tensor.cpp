#include "flashjit/tensor.hpp"

#include <algorithm>
#include <string>

#include "support/fail.hpp"
#include "support/quote.hpp"
#include "support/text.hpp"

namespace flashjit {
namespace {

using detail::fail;
using detail::in_quotes;

struct DTypeInfo {
  std::size_t bytes;
  std::array<std::string_view, 4> names;  // the first is the one that we print
};

constexpr std::array<DTypeInfo, 12> kDTypes{{
    {1, {"bool", "boolean"}},
    {1, {"int8", "i8"}},
    {1, {"uint8", "u8"}},
    {2, {"int16", "i16"}},
    {4, {"int32", "i32", "int"}},
    {8, {"int64", "i64", "long"}},
    {2, {"fp16", "f16", "float16", "half"}},
    {2, {"bf16", "bfloat16"}},
    {4, {"fp32", "f32", "float32", "float"}},
    {8, {"fp64", "f64", "float64", "double"}},
    {1, {"e4m3", "f8_e4m3", "float8_e4m3fn", "fp8"}},
    {1, {"e5m2", "f8_e5m2", "float8_e5m2"}},
}};

constexpr std::array<std::string_view, 3> kLayouts{"bshd", "bhsd", "thd"};

bool matches(std::string_view text, std::string_view name) {
  return !name.empty() && detail::lower_case(text) == name;
}

}  // namespace

std::size_t size_of(DType dtype) { return kDTypes.at(static_cast<std::size_t>(dtype)).bytes; }

std::string_view name_of(DType dtype) {
  return kDTypes.at(static_cast<std::size_t>(dtype)).names[0];
}

std::string_view name_of(Layout layout) { return kLayouts.at(static_cast<std::size_t>(layout)); }

DType parse_dtype(std::string_view name) {
  for (std::size_t i = 0; i < kDTypes.size(); ++i) {
    for (const std::string_view synonym : kDTypes[i].names) {
      if (matches(name, synonym)) return static_cast<DType>(i);
    }
  }
  constexpr std::string_view kFnuz = "fnuz";
  if (name.size() >= kFnuz.size() && matches(name.substr(name.size() - kFnuz.size()), kFnuz)) {
    fail(
        "the dtype {} is one of AMD's fnuz types, whose exponent bias and NaN differ from those "
        "of NVIDIA's fp8; expected e4m3 (float8_e4m3fn) or e5m2, so convert the tensor",
        in_quotes(name));
  }
  fail("unknown dtype {}; expected one of {}", in_quotes(name),
       detail::joined(kDTypes, [](const DTypeInfo& info) { return info.names[0]; }));
}

Layout parse_layout(std::string_view name) {
  for (std::size_t i = 0; i < kLayouts.size(); ++i) {
    if (matches(name, kLayouts[i])) return static_cast<Layout>(i);
  }
  fail("unknown layout {}; expected bshd, bhsd or thd", in_quotes(name));
}

Tensor::Tensor(const void* data, DType dtype, std::span<const std::int64_t> shape,
               std::span<const std::int64_t> strides)
    : data(const_cast<void*>(data)), dtype(dtype), rank(static_cast<int>(shape.size())) {
  if (rank > kMaxRank) fail("a tensor has {} axes; at most {} are supported", rank, kMaxRank);
  if (!strides.empty() && strides.size() != shape.size()) {
    fail("a tensor has {} axes but {} strides", rank, strides.size());
  }
  std::int64_t step = 1;
  for (int axis = rank - 1; axis >= 0; --axis) {
    if (shape[axis] < 0) fail("axis {} of a tensor has the negative size {}", axis, shape[axis]);
    this->shape[axis] = shape[axis];
    this->strides[axis] = strides.empty() ? step : strides[axis];
    if (__builtin_mul_overflow(step, std::max<std::int64_t>(shape[axis], 1), &step)) {
      fail("a tensor has more than 2^63 elements");
    }
  }
}

Tensor::Tensor(const void* data, DType dtype, std::initializer_list<std::int64_t> shape,
               std::initializer_list<std::int64_t> strides)
    : Tensor(data, dtype, std::span(shape), std::span(strides)) {}

std::int64_t Tensor::num_elements() const {
  std::int64_t count = given() ? 1 : 0;
  for (int axis = 0; axis < rank; ++axis) count *= shape[axis];
  return count;
}

Tensor Tensor::slice(int axis, std::int64_t start, std::int64_t length) const {
  if (axis < 0 || axis >= rank) fail("slice: no axis {} in a tensor of rank {}", axis, rank);
  if (start < 0 || length < 0 || length > shape[axis] - start) {
    fail("slice: {} entries from {} on do not lie within the {} of axis {}", length, start,
         shape[axis], axis);
  }
  Tensor part = *this;
  part.data = static_cast<std::byte*>(data) +
              start * strides[axis] * static_cast<std::int64_t>(size_of(dtype));
  part.shape[axis] = length;
  return part;
}

}  // namespace flashjit
