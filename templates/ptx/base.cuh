// Qualifiers and a thread's place in the launch. Only the files of ptx/ hold inline assembly or
// CUDA built-ins, so that replacing this folder makes a kernel ordinary C++.
#pragma once

#include "common/problem.cuh"

#define FJ_DEVICE __device__ __forceinline__
// An entry point. The bound on a multiprocessor's blocks sets how many registers a thread has.
#define FJ_RESIDENT_KERNEL(threads, blocks) \
  extern "C" __global__ void __launch_bounds__(threads, blocks)
#define FJ_KERNEL(threads) FJ_RESIDENT_KERNEL(threads, 1)
#define FJ_PARAMETER const __grid_constant__
#define FJ_UNROLL _Pragma("unroll")
#define FJ_NO_UNROLL _Pragma("unroll 1")

namespace fj {

constexpr int kCapability = __CUDA_ARCH__ / 10;  // 86 for sm_86

FJ_DEVICE int thread_index() { return static_cast<int>(threadIdx.x); }
FJ_DEVICE int block_index() { return static_cast<int>(blockIdx.x); }
FJ_DEVICE int num_blocks() { return static_cast<int>(gridDim.x); }

// The block's dynamic shared memory, aligned for the 128-byte swizzle.
template <class Storage>
FJ_DEVICE Storage& shared_storage() {
  extern __shared__ __align__(1024) char dynamic_shared[];
  return *reinterpret_cast<Storage*>(dynamic_shared);
}

FJ_DEVICE u32 shared_address(const void* pointer) {
  return static_cast<u32>(__cvta_generic_to_shared(pointer));
}

// Hides where a value came from, so that what is derived from it is not hoisted into registers.
FJ_DEVICE u32 opaque(u32 value) {
  asm volatile("" : "+r"(value));
  return value;
}

// A warpgroup gives registers to the block's pool, or waits to take some from it.
template <int Count>
FJ_DEVICE void shrink_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(Count));
}
template <int Count>
FJ_DEVICE void grow_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(Count));
}

}  // namespace fj
