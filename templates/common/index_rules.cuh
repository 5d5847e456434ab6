// Which values of cu_seqlens and of a cache's indices are faults. The kernels and the host's checks
// share these rules.
#pragma once

#include "common/cache_index.cuh"
#include "common/fault.cuh"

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
// with rows to append may also be starting, which its first page tells.
constexpr bool is_padding_request(const CacheIndex& cache, int request) {
  if (cache.slots != nullptr && cache.slots[request] < 0) return true;
  if (cache.lengths == nullptr || cache.lengths[request] != 0) return false;
  return rows_to_append(cache, request) == 0 ||
         (cache.page_table != nullptr && cache.capacity > 0 &&
          cache.page_table[request * cache.page_table_stride] < 0);
}

// The rest is for requests that are not padding.
constexpr Fault request_fault(const CacheIndex& cache, int request) {
  const int length = cache.lengths != nullptr ? cache.lengths[request] : cache.capacity;
  const int first = cache.left_padding != nullptr ? cache.left_padding[request] : 0;
  if (length < 0 || length > cache.capacity) {
    return {FaultKind::length, request, length, cache.capacity};
  }
  const int fresh = rows_to_append(cache, request);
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
  const int column = static_cast<int>(cache.page_rows.quotient(row));
  const int page = cache.page_table[request * cache.page_table_stride + column];
  if (has_entry(cache, page)) return {};
  return {FaultKind::page, request, page, cache.entries, column};
}

// The rows of one slot or page that a request appends to. No two runs may overlap.
struct AppendRun {
  int request = 0;
  int entry = -1;  // -1: the run is unused
  Interval rows{};
};

// Runs are numbered so that nobody needs the lengths to count them: a request may start and end
// inside a page, so it gets two more than its new rows could fill.
constexpr int first_run(const CacheIndex& cache, int request) {
  if (cache.page_table == nullptr) return request;
  const Side& fresh = cache.fresh;
  const i64 row = fresh.cu_seqlens == nullptr ? i64{request} * fresh.rows
                                              : clamped(fresh.cu_seqlens[request], 0, fresh.rows);
  return static_cast<int>(cache.page_rows.quotient(static_cast<u32>(row))) + 2 * request;
}

// At least as many as there are; 0 if none can overlap.
constexpr i64 count_runs(const CacheIndex& cache, int requests) {
  const i64 rows = i64{cache.fresh.cu_seqlens == nullptr ? requests : 1} * cache.fresh.rows;
  if (rows == 0) return 0;
  if (cache.page_table == nullptr) return cache.slots != nullptr ? requests : 0;
  return cache.page_rows.quotient(static_cast<u32>(rows)) + i64{2} * requests;
}

constexpr AppendRun append_run(const CacheIndex& cache, int requests, int number) {
  int request = 0;
  for (int end = requests; end - request > 1;) {
    const int middle = (request + end) / 2;
    (first_run(cache, middle) <= number ? request : end) = middle;
  }
  const int length = length_before_append(cache, request);
  const int size = rows_in_entry(cache);
  const i64 start =
      (i64{cache.page_rows.quotient(length)} + number - first_run(cache, request)) * size;
  const int last = cached_rows(cache, request).max;
  if (start < 0 || start > last || is_padding_request(cache, request)) return {};
  const int origin = static_cast<int>(start);
  const Interval rows = Interval{length - origin, last - origin} & Interval{0, size - 1};
  return {request, rows.empty() ? -1 : entry_of(cache, request, origin), rows};
}

constexpr Fault overlap_fault(const CacheIndex& cache, const AppendRun& a, const AppendRun& b) {
  const Interval rows = a.rows & b.rows;
  if (a.entry < 0 || a.entry != b.entry || rows.empty()) return {};
  return {cache.page_table != nullptr ? FaultKind::shared_page : FaultKind::shared_slot,
          least(a.request, b.request), greatest(a.request, b.request), a.entry, rows.min};
}

}  // namespace fj
