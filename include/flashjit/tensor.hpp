#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <initializer_list>
#include <span>
#include <string_view>

#include "flashjit/export.h"

namespace flashjit {

/// How elements are stored. Attention runs on fp16, bf16 and fp32; an input may have any of these.
enum class DType : std::uint8_t {
  boolean,
  int8,
  uint8,
  int16,
  int32,
  int64,
  fp16,
  bf16,
  fp32,
  fp64,
  e4m3,
  e5m2
};

inline constexpr DType fp16 = DType::fp16;
inline constexpr DType bf16 = DType::bf16;
inline constexpr DType fp32 = DType::fp32;
inline constexpr DType e4m3 = DType::e4m3;
inline constexpr DType e5m2 = DType::e5m2;

/// The order of the axes of q, k, v, out and their gradients.
enum class Layout : std::uint8_t {
  bshd,  ///< [batch, seq, head, dim]
  bhsd,  ///< [batch, head, seq, dim]
  thd,   ///< [token, head, dim]: sequences packed end to end, delimited by cu_seqlens
};

FLASHJIT_API std::size_t size_of(DType dtype);
FLASHJIT_API std::string_view name_of(DType dtype);
FLASHJIT_API std::string_view name_of(Layout layout);

/// Ignore case and accept the usual synonyms (`bfloat16`, `F32`). Throw InvalidArgument.
FLASHJIT_API DType parse_dtype(std::string_view name);
FLASHJIT_API Layout parse_layout(std::string_view name);

/// A strided view of memory that the caller owns. A default-constructed tensor means "not given".
struct FLASHJIT_API Tensor {
  static constexpr int kMaxRank = 6;

  Tensor() = default;
  /// Strides count elements. Without them the tensor is contiguous, last axis fastest.
  Tensor(const void* data, DType dtype, std::span<const std::int64_t> shape,
         std::span<const std::int64_t> strides = {});
  Tensor(const void* data, DType dtype, std::initializer_list<std::int64_t> shape,
         std::initializer_list<std::int64_t> strides = {});

  [[nodiscard]] bool given() const { return rank >= 0; }
  [[nodiscard]] std::int64_t num_elements() const;
  /// The `length` entries from `start` on along `axis`, in the same memory.
  [[nodiscard]] Tensor slice(int axis, std::int64_t start, std::int64_t length) const;

  void* data = nullptr;
  DType dtype = DType::fp32;
  int rank = -1;
  std::array<std::int64_t, kMaxRank> shape{};
  std::array<std::int64_t, kMaxRank> strides{};
};

}  // namespace flashjit
