// What the host twin of ptx/ asks of the emulated GPU, which lives in the mock driver. Each call
// acts for the thread that is running. Shared addresses are 32-bit, as on the device.
#pragma once

#include "common/problem.cuh"

// For code that reads the emulator's own memory, which a kernel may not.
#define FJ_UNCHECKED __attribute__((no_sanitize("kernel-address", "undefined")))

namespace fj::harness {

using Address = __UINTPTR_TYPE__;

struct Range {
  Address begin;
  Address bytes;
};

// What `cuModuleGetFunction` finds for each kernel.
struct Entry {
  void (*call)(void** parameters);
  int max_threads;
  int parameter_bytes;
};

// One thread's part in a wgmma. A comes from `a_registers` unless that is null.
struct Product {
  FloatType type;
  int n;
  bool transpose_a;
  bool transpose_b;
  bool add;
  u32 a;
  u32 b;
  float* d;
  const u32* a_registers;
};

struct Running {
  int thread;
  int block;
  int blocks;
  Range stack;
  Range shared;
};

#pragma GCC visibility push(default)

extern Running running;

[[noreturn]] __attribute__((format(printf, 1, 2))) void fault(const char* format, ...);

void check_access(Address address, Address bytes, const char* verb);
void check_global(const void* address, Address bytes, const char* verb);
void* shared_pointer(u32 address, u32 bytes, u32 alignment);
u32 shared_address_of(const void* pointer);

// Waits for all lanes to make the same `operation`, and returns their 32 values.
const u64* exchange(const char* operation, u64 value);
void block_barrier();
void named_barrier(int id, int threads, bool wait);
void mbarrier_init(u32 address, int arrivals);
void mbarrier_arrive(u32 address, int expected_bytes);
bool mbarrier_test(u32 address, u32 parity);
void mbarrier_wait(u32 address, u32 parity);
void set_registers(int count);

// A thread that polls sleeps until another one publishes something.
void sleep();
void publish();

void copy_in(u32 target, const void* map, const int* at, u32 barrier);
void copy_out(const void* map, const int* at, u32 source, bool add);
void copy_commit();
void copy_wait(bool written);

void async_copy(u32 target, const void* source, int bytes, bool exists);
void async_commit();
void async_wait(int pending);
void async_signal(u32 barrier);

void read_matrices(u32* registers, u32 address, int count, bool transposed);
void warp_product(FloatType type, float* d, const u32* a, const u32* b);

void product_fence();
void product_issue(const Product& product);
void product_commit();
void product_wait(int pending);

#pragma GCC visibility pop

FJ_UNCHECKED inline u64 value_of(const u64* exchanged, int lane) { return exchanged[lane]; }

inline float half_to_float(u32 bits) {
  const u32 magnitude = (bits & 0x7fff) << 13;
  const float scaled = __builtin_bit_cast(float, magnitude) * 0x1p112F;
  const u32 special = (bits & 0x7c00) == 0x7c00 ? 0x7f800000 : 0;
  return __builtin_bit_cast(float,
                            __builtin_bit_cast(u32, scaled) | special | (bits & 0x8000) << 16);
}

// An e5m2 is the high byte of an fp16. An e4m3 has a smaller bias, no infinity and one NaN.
inline u32 fp8_to_half(u32 bits, FloatType type) {
  if (type == FloatType::e5m2) return bits << 8;
  u32 magnitude = bits & 0x7f;
  if (magnitude == 0x7f) return 0x7fff;
  const u32 sign = (bits & 0x80) << 8;
  if (magnitude == 0) return sign;
  u32 exponent = 8;
  for (; magnitude < 8; magnitude *= 2) --exponent;
  return sign | ((magnitude << 7) + (exponent << 10));
}

}  // namespace fj::harness
