// The tensor-core instruction of one warp, which every GPU since sm_80 has.
#pragma once

#include "ptx/base.cuh"

namespace fj {

// d += A B, where d is 16 x 8 and lies as common/fragment.cuh says. The depth is 32 bytes. Lane l
// holds word l % 4 of each half of the depth: of A's rows l / 4 and 8 further (a[0] and a[1] for
// the first half), and of B's column l / 4. Of an fp32 operand only the bits of a tf32 count, and
// the sum may be truncated.
template <FloatType Type>
FJ_DEVICE void mma(float* d, const u32* a, const u32* b) {
#define FJ_MMA(shape, type)                                                           \
  asm volatile("mma.sync.aligned." shape ".row.col.f32." type "." type                \
               ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
               : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])                       \
               : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]))
  if constexpr (Type == FloatType::bf16) {
    FJ_MMA("m16n8k16", "bf16");
  } else if constexpr (Type == FloatType::fp16) {
    FJ_MMA("m16n8k16", "f16");
  } else {
    FJ_MMA("m16n8k8", "tf32");
  }
#undef FJ_MMA
}

// To nearest, with 10 bits of mantissa.
FJ_DEVICE u32 round_to_tf32(float x) {
  u32 bits;
  asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(bits) : "f"(x));
  return bits;
}

// As load_matrices, for two matrices whose rows lanes 0 to 15 give.
template <bool Transposed>
FJ_DEVICE void load_two_matrices(u32* registers, u32 address) {
  if constexpr (Transposed) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x2.trans.shared.b16 {%0, %1}, [%2];"
                 : "=r"(registers[0]), "=r"(registers[1])
                 : "r"(address)
                 : "memory");
  } else {
    asm volatile("ldmatrix.sync.aligned.m8n8.x2.shared.b16 {%0, %1}, [%2];"
                 : "=r"(registers[0]), "=r"(registers[1])
                 : "r"(address)
                 : "memory");
  }
}

FJ_DEVICE u32 load_shared_word(u32 address) {
  u32 word;
  asm volatile("ld.shared.u32 %0, [%1];" : "=r"(word) : "r"(address) : "memory");
  return word;
}

}  // namespace fj
