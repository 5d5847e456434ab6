// A warp's matrix product. Each M tile of the result lies as common/mma_layout.cuh says.
#pragma once

#include "common/fragment.cuh"
#include "portable/operands.cuh"

namespace fj {

// A fragment as the tensor cores take it. An fp32 number is the sum of two tf32 ones.
template <FloatType Type>
struct Terms {
  static constexpr bool kSplit = Type == FloatType::fp32 && !Config::kTf32;

  FJ_DEVICE void prepare() {
    FJ_UNROLL
    for (int i = 0; Type == FloatType::fp32 && i < 4; ++i) {
      const float whole = float_from_bits(large[i]);
      large[i] = round_to_tf32(whole);
      if (kSplit) small[i] = bits_of(whole - float_from_bits(large[i]));
    }
  }

  Fragment large;
  Fragment small;
};

// For the first or the second eight of b's columns.
template <FloatType Type>
FJ_DEVICE void add_product(float* sums, const Terms<Type>& a, const Terms<Type>& b, int eight) {
  if constexpr (Terms<Type>::kSplit) {
    // The tensor cores truncate their sums, so the long sum is kept outside them.
    float part[4] = {};
    mma<Type>(part, a.small, b.large + 2 * eight);
    mma<Type>(part, a.large, b.small + 2 * eight);
    mma<Type>(part, a.large, b.large + 2 * eight);
    FJ_UNROLL
    for (int i = 0; i < 4; ++i) sums[i] += part[i];
  } else {
    mma<Type>(sums, a.large, b.large + 2 * eight);
  }
}

constexpr int rounds_for(int depth, FloatType type) {
  return round_up(depth * bytes_of(type), 32) / 32;
}

// sums += left x right
template <int Depth, FloatType Type = Config::kScoreType, int MTiles, int N, class Left,
          class Right>
FJ_DEVICE void multiply(float (&sums)[MTiles][N], const Left& left, const Right& right) {
  FJ_UNROLL
  for (int round = 0; round < rounds_for(Depth, Type); ++round) {
    Terms<Type> a[MTiles];
    FJ_UNROLL
    for (int m_tile = 0; m_tile < MTiles; ++m_tile) {
      left.load(a[m_tile].large, m_tile, round);
      a[m_tile].prepare();
    }
    FJ_UNROLL
    for (int block = 0; block < N / 8; ++block) {
      if (!right.has(block)) continue;
      Terms<Type> b;
      right.load(b.large, block, round);
      b.prepare();
      FJ_UNROLL
      for (int i = 0; i < 2 * MTiles; ++i) {
        add_product(&sums[i / 2][8 * block + i % 2 * 4], a[i / 2], b, i % 2);
      }
    }
  }
}

template <int MTiles, int N>
FJ_DEVICE void clear(float (&sums)[MTiles][N]) {
  FJ_UNROLL
  for (int i = 0; i < MTiles * N; ++i) sums[i / N][i % N] = 0;
}

// After a product with RightColumns of fp8, which leaves a lane four neighbours of each block.
template <int N>
FJ_DEVICE void restore_columns(float (&sums)[N]) {
  const int lane = lane_index();
  FJ_UNROLL
  for (int block = 0; block < N; block += 8) {
    float restored[8];
    FJ_UNROLL
    for (int i = 0; i < 8; ++i) {
      const int owner = lane / 4 * 4 + i / 4 * 2 + lane % 4 / 2;
      const float* pair = &sums[block + i % 2 * 4 + Layout::row_of(i) * 2];
      const float first = shuffle(pair[0], owner);
      const float second = shuffle(pair[1], owner);
      restored[i] = lane % 2 == 0 ? first : second;
    }
    FJ_UNROLL
    for (int i = 0; i < 8; ++i) sums[block + i] = restored[i];
  }
}

}  // namespace fj
