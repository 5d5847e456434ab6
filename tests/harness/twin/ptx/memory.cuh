#pragma once

#include "ptx/base.cuh"

namespace fj {

namespace harness {

// This lane's word of matrix `m`, given every lane's row address.
inline u32& matrix_word(const u64* rows, int m) {
  const int lane = thread_index() % 32;
  const auto row = static_cast<u32>(value_of(rows, 8 * m + lane / 4));
  return static_cast<u32*>(shared_pointer(row, 16, 16))[lane % 4];
}

inline u64 replace(u64* address, u64 (*update)(u64, u64, u64), u64 x, u64 y = 0) {
  check_global(address, sizeof(u64), "updates");
  const u64 old = *address;
  *address = update(old, x, y);
  publish();
  return old;
}

}  // namespace harness

FJ_DEVICE void load_matrices(u32* registers, u32 address) {
  harness::read_matrices(registers, address, 4, false);
}
FJ_DEVICE void load_transposed_matrices(u32* registers, u32 address) {
  harness::read_matrices(registers, address, 4, true);
}
// The second exchange makes the move one step of the whole warp, as it is on the device.
FJ_DEVICE void store_matrices(u32 address, const u32* registers) {
  const u64* rows = harness::exchange("store_matrices", address);
  for (int m = 0; m < 4; ++m) harness::matrix_word(rows, m) = registers[m];
  harness::exchange("store_matrices", 0);
}

FJ_DEVICE void store_shared(u32 address, float x) {
  *static_cast<float*>(harness::shared_pointer(address, 4, 4)) = x;
}

FJ_DEVICE void load_shared(u32 (&words)[4], u32 address) {
  __builtin_memcpy(words, harness::shared_pointer(address, 16, 16), 16);
}
FJ_DEVICE void store_shared(u32 address, const u32 (&words)[4]) {
  __builtin_memcpy(harness::shared_pointer(address, 16, 16), words, 16);
}

FJ_DEVICE void store_to_host(void* address, int a, int b, int c, int d) {
  const int words[] = {a, b, c, d};
  harness::check_global(address, sizeof words, "writes");
  __builtin_memcpy(address, words, sizeof words);
}

FJ_DEVICE void prefetch_line(const void* address) {
  harness::check_global(address, 1, "prefetches");
}

template <class... Floats>
FJ_DEVICE void reduce_add(float* address, Floats... values) {
  harness::check_global(address, sizeof(float) * sizeof...(values), "adds to");
  ((*address++ += values), ...);
}

FJ_DEVICE void reduce_max(int* address, int x) {
  harness::check_global(address, sizeof x, "updates");
  if (x > *address) *address = x;
}
FJ_DEVICE void reduce_min(u32* address, u32 x) {
  harness::check_global(address, sizeof x, "updates");
  if (x < *address) *address = x;
}
FJ_DEVICE void reduce_add_if(bool condition, float* address, float x) {
  if (condition) reduce_add(address, x);
}
template <class T>
FJ_DEVICE void store_if(bool condition, T* address, T x) {
  if (!condition) return;
  harness::check_global(address, sizeof(T), "writes");
  *address = x;
}

FJ_DEVICE u64 atomic_add(u64* address, u64 value) {
  return harness::replace(address, [](u64 old, u64 x, u64) { return old + x; }, value);
}
FJ_DEVICE u64 atomic_exchange(u64* address, u64 value) {
  return harness::replace(address, [](u64, u64 x, u64) { return x; }, value);
}
FJ_DEVICE u32 atomic_exchange(u32* address, u32 value) {
  harness::check_global(address, sizeof(u32), "updates");
  const u32 old = *address;
  *address = value;
  return old;
}
FJ_DEVICE u64 atomic_compare_exchange(u64* address, u64 expected, u64 value) {
  return harness::replace(
      address, [](u64 old, u64 x, u64 y) { return old == x ? y : old; }, expected, value);
}

template <class Integer>
FJ_DEVICE Integer load_acquire(const Integer* address) {
  harness::check_global(address, sizeof(Integer), "reads");
  return *address;
}
FJ_DEVICE void store_release(u64* address, u64 value) { atomic_exchange(address, value); }
FJ_DEVICE void add_release(int* address, int value) {
  harness::check_global(address, sizeof(int), "adds to");
  *address += value;
  harness::publish();
}
FJ_DEVICE void fence_release() {}
FJ_DEVICE void pause() { harness::sleep(); }

}  // namespace fj
