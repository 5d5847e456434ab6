// Matrix moves in shared memory, and atomics on global memory.
#pragma once

#include "ptx/base.cuh"

namespace fj {

// Four 8 x 8 matrices of 16-bit numbers. Lane i gives the address of row i % 8 of matrix i / 8,
// and holds in registers[m] columns 2 * (i % 4) and the next of row i / 4 of matrix m.
FJ_DEVICE void load_matrices(u32* registers, u32 address) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(registers[0]), "=r"(registers[1]), "=r"(registers[2]), "=r"(registers[3])
               : "r"(address)
               : "memory");
}
// The same, but a lane holds rows 2 * (i % 4) and the next of column i / 4.
FJ_DEVICE void load_transposed_matrices(u32* registers, u32 address) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(registers[0]), "=r"(registers[1]), "=r"(registers[2]), "=r"(registers[3])
               : "r"(address)
               : "memory");
}
FJ_DEVICE void store_matrices(u32 address, const u32* registers) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(address),
               "r"(registers[0]), "r"(registers[1]), "r"(registers[2]), "r"(registers[3])
               : "memory");
}

FJ_DEVICE void store_shared(u32 address, float x) {
  asm volatile("st.shared.f32 [%0], %1;" ::"r"(address), "f"(x) : "memory");
}

// Four words, on a multiple of 16 bytes.
FJ_DEVICE void load_shared(u32 (&words)[4], u32 address) {
  asm volatile("ld.shared.v4.u32 {%0, %1, %2, %3}, [%4];"
               : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
               : "r"(address)
               : "memory");
}
FJ_DEVICE void store_shared(u32 address, const u32 (&words)[4]) {
  asm volatile("st.shared.v4.u32 [%0], {%1, %2, %3, %4};" ::"r"(address), "r"(words[0]),
               "r"(words[1]), "r"(words[2]), "r"(words[3])
               : "memory");
}

// Four words in one piece, to mapped host memory on a multiple of 16 bytes.
FJ_DEVICE void store_to_host(void* address, int a, int b, int c, int d) {
  asm volatile("st.volatile.global.v4.s32 [%0], {%1, %2, %3, %4};" ::"l"(address), "r"(a), "r"(b),
               "r"(c), "r"(d));
}

// Starts a line's way from memory to L2.
FJ_DEVICE void prefetch_line(const void* address) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
}

// Atomic additions that return nothing. Vectors need their natural alignment.
FJ_DEVICE void reduce_add(float* address, float x) {
  asm volatile("red.global.add.f32 [%0], %1;" ::"l"(address), "f"(x));
}
FJ_DEVICE void reduce_add(float* address, float x, float y) {
  if constexpr (kCapability >= 90) {
    asm volatile("red.global.add.v2.f32 [%0], {%1, %2};" ::"l"(address), "f"(x), "f"(y));
  } else {
    reduce_add(address, x);
    reduce_add(address + 1, y);
  }
}
FJ_DEVICE void reduce_max(int* address, int x) { atomicMax(address, x); }
FJ_DEVICE void reduce_min(u32* address, u32 x) { atomicMin(address, x); }
// These take no branch, whatever the code around them.
FJ_DEVICE void reduce_add_if(bool condition, float* address, float x) {
  asm volatile(
      "{.reg .pred p; setp.ne.b32 p, %2, 0; @p red.global.add.f32 [%0], %1;}" ::"l"(address),
      "f"(x), "r"(int{condition}));
}
FJ_DEVICE void store_if(bool condition, u32* address, u32 x) {
  asm volatile("{.reg .pred p; setp.ne.b32 p, %2, 0; @p st.global.b32 [%0], %1;}" ::"l"(address),
               "r"(x), "r"(int{condition}));
}
FJ_DEVICE void store_if(bool condition, unsigned short* address, unsigned short x) {
  asm volatile("{.reg .pred p; setp.ne.b32 p, %2, 0; @p st.global.b16 [%0], %1;}" ::"l"(address),
               "h"(x), "r"(int{condition}));
}
// Only since sm_90.
FJ_DEVICE void reduce_add(float* address, float x, float y, float z, float w) {
  asm volatile("red.global.add.v4.f32 [%0], {%1, %2, %3, %4};" ::"l"(address), "f"(x), "f"(y),
               "f"(z), "f"(w));
}

// These return the old value.
FJ_DEVICE u64 atomic_add(u64* address, u64 value) { return atomicAdd(address, value); }
FJ_DEVICE u64 atomic_exchange(u64* address, u64 value) { return atomicExch(address, value); }
FJ_DEVICE u32 atomic_exchange(u32* address, u32 value) { return atomicExch(address, value); }
FJ_DEVICE u64 atomic_compare_exchange(u64* address, u64 expected, u64 value) {
  return atomicCAS(address, expected, value);
}

// Hand-over between blocks. A loop that polls must call `pause`.
FJ_DEVICE int load_acquire(const int* address) {
  int value;
  asm volatile("ld.acquire.gpu.global.s32 %0, [%1];" : "=r"(value) : "l"(address) : "memory");
  return value;
}
FJ_DEVICE u64 load_acquire(const u64* address) {
  u64 value;
  asm volatile("ld.acquire.gpu.global.u64 %0, [%1];" : "=l"(value) : "l"(address) : "memory");
  return value;
}
FJ_DEVICE void store_release(u64* address, u64 value) {
  asm volatile("st.release.gpu.global.u64 [%0], %1;" ::"l"(address), "l"(value) : "memory");
}
FJ_DEVICE void add_release(int* address, int value) {
  asm volatile("red.release.gpu.global.add.s32 [%0], %1;" ::"l"(address), "r"(value) : "memory");
}
FJ_DEVICE void fence_release() { asm volatile("fence.acq_rel.gpu;" ::: "memory"); }
FJ_DEVICE void pause() { asm volatile("nanosleep.u32 20;"); }

}  // namespace fj
