#pragma once

#include "ptx/base.cuh"

namespace fj {

template <FloatType Type, int N, bool TransposeA, bool TransposeB>
FJ_DEVICE void wgmma_shared(float* d, u32 a, u32 b, bool add) {
  harness::product_issue({Type, N, TransposeA, TransposeB, add, a, b, d, nullptr});
}
template <FloatType Type, int N, bool TransposeB>
FJ_DEVICE void wgmma_registers(float* d, const u32* a, u32 b, bool add) {
  harness::product_issue({Type, N, false, TransposeB, add, 0, b, d, a});
}

FJ_DEVICE void wgmma_fence() { harness::product_fence(); }
FJ_DEVICE void wgmma_commit() { harness::product_commit(); }
template <int Pending>
FJ_DEVICE void wgmma_wait() {
  harness::product_wait(Pending);
}

// The registers' addresses have escaped to the emulator, which is all that the compiler needs.
template <int N>
FJ_DEVICE void pin(float (&)[N]) {}
template <int N>
FJ_DEVICE void pin(u32 (&)[N]) {}

}  // namespace fj
