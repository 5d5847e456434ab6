// Asynchronous matrix products of a warpgroup: D[64 x N] (+)= A[64 x 16] B[16 x N].
#pragma once

#include "ptx/base.cuh"

namespace fj {

// An operand in shared memory is passed as the low word of its descriptor: the address / 16, and
// from bit 16 on the leading byte offset / 16. The high word is always 0x40000040: the 128-byte
// swizzle, and 1024 bytes between groups of 8 rows. Whole descriptors would be hoisted and spill.
//
// With an fp8 type the depth is 32 and nothing can be transposed. A in registers then has four
// neighbours in each: columns 4 * (lane % 4) on, and 16 further in a[2] and a[3].
//
// An instruction lists its accumulators one by one, so the generator writes the specialisations
// that a kernel needs into ptx/wgmma_shapes.cuh.
template <FloatType Type, int N, bool TransposeA, bool TransposeB>
FJ_DEVICE void wgmma_shared(float* d, u32 a, u32 b, bool add);
template <FloatType Type, int N, bool TransposeB>
FJ_DEVICE void wgmma_registers(float* d, const u32* a, u32 b, bool add);

FJ_DEVICE void wgmma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
FJ_DEVICE void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }
template <int Pending>
FJ_DEVICE void wgmma_wait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(Pending) : "memory");
}

// Keeps the compiler from moving accesses to these registers across an asynchronous product.
template <int N>
FJ_DEVICE void pin(float (&registers)[N]) {
  FJ_UNROLL
  for (int i = 0; i < N; ++i) asm volatile("" : "+f"(registers[i])::"memory");
}
template <int N>
FJ_DEVICE void pin(u32 (&registers)[N]) {
  FJ_UNROLL
  for (int i = 0; i < N; ++i) asm volatile("" : "+r"(registers[i])::"memory");
}

}  // namespace fj

#include "ptx/wgmma_shapes.cuh"
