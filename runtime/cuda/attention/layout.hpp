#pragma once

#include <algorithm>
#include <cstddef>

#include "runtime/backend/call.hpp"
#include "support/fail.hpp"
#include "templates/common/parameters.cuh"

/// The tensors that the passes keep in their workspace.
namespace flashjit::detail {

constexpr std::size_t aligned(std::size_t bytes) {
  constexpr std::size_t kAlignment = 256;
  return (bytes + kAlignment - 1) / kAlignment * kAlignment;
}

constexpr std::size_t num_elements(const RowExtents& e) {
  return std::size_t{1} * e.batch * e.heads * e.rows * e.width;
}

constexpr std::size_t fp32_bytes(const RowExtents& e) { return sizeof(float) * num_elements(e); }

/// [batch][head][row][width]
constexpr fj::Rows contiguous_rows(void* data, const RowExtents& e, fj::FloatType type) {
  const fj::i64 head_stride = fj::i64{e.rows} * e.width;
  return {data, head_stride * e.heads, e.width, head_stride, type};
}

/// See fj::kPaddingSequences.
constexpr int count_slots(const fj::Side& side, int tile_rows, int sequences) {
  return side.cu_seqlens != nullptr ? side.rows / tile_rows + sequences + fj::kPaddingSequences
                                    : (side.rows + tile_rows - 1) / tile_rows;
}

constexpr int kMaxCount = 1 << 30;  // of items or cells, which the kernels number in 32 bits

inline int checked_count(double count, std::string_view what) {
  if (count > kMaxCount) fail("the call has {} {}; the GPU takes at most 2^30", count, what);
  return static_cast<int>(count);
}

constexpr int group_size(const fj::Problem& problem) {
  return std::max(problem.heads / std::max(problem.kv_heads, 1), 1);
}

}  // namespace flashjit::detail
