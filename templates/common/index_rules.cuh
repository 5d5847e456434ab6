// Which values of cu_seqlens and of a cache's indices are faults. The kernels and the host's checks
// share these rules.
#pragma once

#include "common/fault.cuh"
#include "common/problem.cuh"

namespace fj {

// Entry i of a packed side's cu_seqlens. One that follows an overrun is not blamed for it.
constexpr Fault boundary_fault(FaultKind kind, const Side& side, int i) {
  const int token = side.cu_seqlens[i];
  const int previous = i > 0 ? side.cu_seqlens[i - 1] : 0;
  const int lowest = previous < 0 || previous > side.total ? 0 : previous;
  if (lowest <= token && token <= side.total) return {};
  return {kind, i, token, side.total, lowest};
}

// Whether a request only fills its batch, so that none of its values is a fault. One of length 0
// with `fresh` rows to append may also be starting, which its first page tells.
constexpr bool is_padding_request(const CacheIndex& cache, int request, int fresh) {
  if (cache.slots != nullptr && cache.slots[request] < 0) return true;
  if (cache.lengths == nullptr || cache.lengths[request] != 0) return false;
  return fresh == 0 || (cache.page_table != nullptr && cache.capacity > 0 &&
                        cache.page_table[request * cache.page_table_stride] < 0);
}

constexpr bool has_entry(const CacheIndex& cache, int entry) {
  return static_cast<u32>(entry) < static_cast<u32>(cache.entries);
}

// The rest is for requests that are not padding.
constexpr Fault request_fault(const CacheIndex& cache, int request, int fresh) {
  const int length = cache.lengths != nullptr ? cache.lengths[request] : cache.capacity;
  const int first = cache.left_padding != nullptr ? cache.left_padding[request] : 0;
  if (length < 0 || length > cache.capacity) {
    return {FaultKind::length, request, length, cache.capacity};
  }
  const int end = length + fresh;
  if (end > cache.capacity) return {FaultKind::append, request, length, cache.capacity, fresh};
  if (first < 0 || first > end) return {FaultKind::left_padding, request, first, end};
  if (cache.slots != nullptr && !has_entry(cache, cache.slots[request])) {
    return {FaultKind::slot, request, cache.slots[request], cache.entries};
  }
  return {};
}

// For the position of a row that is rotated.
constexpr Fault position_fault(const Rotary& rotary, int request, int position) {
  if (position < rotary.positions) return {};
  return {FaultKind::position, request, position, rotary.positions};
}

// For a row within a paged cache's capacity. It counts if it is appended, or a query sees it.
constexpr Fault page_fault(const CacheIndex& cache, int request, int row) {
  const int column = row >> cache.page_shift;
  const int page = cache.page_table[request * cache.page_table_stride + column];
  if (has_entry(cache, page)) return {};
  return {FaultKind::page, request, page, cache.entries, column};
}

}  // namespace fj
