// Finds a request's rows in a KV cache. The host includes this file too.
#pragma once

#include "common/divisor.cuh"
#include "common/interval.cuh"
#include "common/problem.cuh"

namespace fj {

// Where each request's keys and values lie. The cache's tensors are Rows whose batch axis counts
// slots or pages. Nothing that the arrays hold may lead to an access outside the cache:
//  - a request's keys are rows [first, end) of its slot, or of its pages laid end to end, where
//    end = min(clamp(lengths[r], 0, capacity) + its new rows, capacity), first =
//    clamp(left_padding[r], 0, end);
//  - a slot or page number outside [0, entries) reads as zeros, and writes to it are dropped.
// index_rules.cuh says which such values are faults.
struct CacheIndex {
  const int* lengths;       // before the append; null: `capacity`
  const int* slots;         // null: request r has slot r
  const int* left_padding;  // null: 0
  const int* page_table;    // [request][capacity / page_rows]; null for a contiguous cache
  i64 page_table_stride;
  Divisor page_rows;  // of 0 without pages, which leaves each row as its remainder
  int entries;        // slots or pages
  int capacity;       // the most rows that a request can have
  Side fresh;         // the rows to append: `rows` for each request, or packed by its cu_seqlens
};

// The rows of `side` that belong to a request: all of them, unless it is packed.
constexpr Interval rows_of_request(const Side& side, int request) {
  if (side.cu_seqlens == nullptr) return {0, side.rows - 1};
  const int first = clamped(side.cu_seqlens[request], 0, side.rows);
  return {first, clamped(side.cu_seqlens[request + 1], first, side.rows) - 1};
}

constexpr int rows_to_append(const CacheIndex& cache, int request) {
  return rows_of_request(cache.fresh, request).size();
}

constexpr int length_before_append(const CacheIndex& cache, int request) {
  if (cache.lengths == nullptr) return cache.capacity;
  return clamped(cache.lengths[request], 0, cache.capacity);
}

// The rows that a request attends to, the appended ones included. If there is none, max = min - 1.
constexpr Interval cached_rows(const CacheIndex& cache, int request) {
  const int end =
      least(length_before_append(cache, request) + rows_to_append(cache, request), cache.capacity);
  const int padding = cache.left_padding == nullptr ? 0 : cache.left_padding[request];
  return {clamped(padding, 0, end), end - 1};
}

constexpr bool has_entry(const CacheIndex& cache, int entry) {
  return static_cast<u32>(entry) < static_cast<u32>(cache.entries);
}

// The slot or page that holds a row, or -1 if that or the row itself is out of range.
constexpr int entry_of(const CacheIndex& cache, int request, int row) {
  if (static_cast<u32>(row) >= static_cast<u32>(cache.capacity)) return -1;
  int entry = request;
  if (cache.page_table != nullptr) {
    entry = cache.page_table[request * cache.page_table_stride + cache.page_rows.quotient(row)];
  } else if (cache.slots != nullptr) {
    entry = cache.slots[request];
  }
  return has_entry(cache, entry) ? entry : -1;
}

constexpr int rows_in_entry(const CacheIndex& cache) {
  return cache.page_table == nullptr ? cache.capacity : cache.page_rows.value();
}

constexpr int row_in_entry(const CacheIndex& cache, int row) {
  return static_cast<int>(cache.page_rows.remainder(row));
}

}  // namespace fj
