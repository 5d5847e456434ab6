#pragma once

#include "ptx/base.cuh"

namespace fj {

template <FloatType Type>
FJ_DEVICE void mma(float* d, const u32* a, const u32* b) {
  harness::warp_product(Type, d, a, b);
}

FJ_DEVICE u32 round_to_tf32(float x) {
  return x != x ? 0x7fffe000 : (__builtin_bit_cast(u32, x) + 0x1000) & 0xffffe000;
}

template <bool Transposed>
FJ_DEVICE void load_two_matrices(u32* registers, u32 address) {
  harness::read_matrices(registers, address, 2, Transposed);
}

FJ_DEVICE u32 load_shared_word(u32 address) {
  return *static_cast<const u32*>(harness::shared_pointer(address, 4, 4));
}

}  // namespace fj
