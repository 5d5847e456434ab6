// Eight neighbouring elements of a row, to and from memory of a type known only at run time.
#pragma once

#include "common/tensor.cuh"

namespace fj {

struct Chunk {
  static constexpr int kSize = 8;
  Floats4 halves[2];

  // Not for fp8. `index` counts elements.
  FJ_DEVICE static Chunk load(const Rows& tensor, i64 index) {
    if (tensor.type == FloatType::fp32) return *at<Chunk, float>(tensor, index);
    return widened(tensor.type, *at<Words4, short>(tensor, index));
  }

  // From 16 bits.
  FJ_DEVICE static Chunk widened(FloatType type, Words4 words) {
    Chunk chunk;
    FJ_UNROLL
    for (int i = 0; i < kSize; ++i) chunk[i] = from_16_bits(type, words.at[i / 2] >> i % 2 * 16);
    return chunk;
  }

  // Not for fp8.
  FJ_DEVICE void store(const Rows& tensor, i64 index) {
    if (tensor.type == FloatType::fp32) {
      *at<Chunk, float>(tensor, index) = *this;
      return;
    }
    Words4 words;
    FJ_UNROLL
    for (int i = 0; i < 4; ++i) {
      words.at[i] = tensor.type == FloatType::bf16
                        ? pack<FloatType::bf16>((*this)[2 * i], (*this)[2 * i + 1])
                        : pack<FloatType::fp16>((*this)[2 * i], (*this)[2 * i + 1]);
    }
    *at<Words4, short>(tensor, index) = words;
  }

  FJ_DEVICE float& operator[](int i) { return halves[i / 4].at[i % 4]; }

  FJ_DEVICE void add(Chunk other, float weight) {
    FJ_UNROLL
    for (int i = 0; i < kSize; ++i) (*this)[i] += other[i] * weight;
  }

  template <class Vector, class Element>
  FJ_DEVICE static Vector* at(const Rows& tensor, i64 index) {
    return reinterpret_cast<Vector*>(static_cast<Element*>(tensor.data) + index);
  }
};

}  // namespace fj
