// Writes results that lie as mma_layout.cuh says to global memory.
#pragma once

#include "common/fragment.cuh"

namespace fj {

// 4 x 4 transposes among a row's lanes, which give each 16 adjacent bytes. A shuffle is slow to
// answer, so all of them take each round together.
template <int N>
FJ_DEVICE void transpose_in_row(Words4 (&blocks)[N]) {
  FJ_UNROLL
  for (int bit = 1; bit < 4; bit *= 2) {
    const bool upper = (lane_index() & bit) != 0;
    FJ_UNROLL
    for (int i = 0; i < 4 * N; ++i) {
      if ((i & bit) != 0) continue;
      u32& low = blocks[i / 4].at[i % 4];
      u32& high = blocks[i / 4].at[i % 4 | bit];
      const u32 got = shuffle_xor(upper ? low : high, bit);
      low = upper ? got : low;
      high = upper ? high : got;
    }
  }
}

template <int Width, int Stripes, int N>
FJ_DEVICE void store_16_bit(const Rows& tensor, const Destination& to, const float (&values)[N]) {
  constexpr int kGroups = striped_width(Width, Stripes) / 8;
  constexpr int kBlocks = Width > 32 ? 2 : 1;  // more at once would spill
  FJ_UNROLL
  for (int r = 0; r < 2; ++r) {
    Words4* chunks = reinterpret_cast<Words4*>(to.in<unsigned short>(tensor, r));
    FJ_UNROLL
    for (int first = 0; first < kGroups; first += 4 * kBlocks) {
      Words4 blocks[kBlocks] = {};
      FJ_UNROLL
      for (int j = 0; j < 4 * kBlocks && first + j < kGroups; ++j) {
        const int i = Layout::element_at(r, 2 * (first + j));
        blocks[j / 4].at[j % 4] = pack<Config::kOutType>(values[i], values[i + 1]);
      }
      transpose_in_row(blocks);
      FJ_UNROLL
      for (int block = 0; block < kBlocks; ++block) {
        const int chunk = first + 4 * block + lane_index() % 4;
        const int place = (first + 4 * block) * Stripes + lane_index() % 4;
        if (to.exists(r) && chunk < kGroups && to.has_column<Width, Stripes>(8 * place)) {
          chunks[place] = blocks[block];
        }
      }
    }
  }
}

// Writes the first `Width` columns in the tensor's own type. Only fp32 can be added to.
// With `Stripes`, that many warps share them.
template <int Width, int Stripes = 1, int N>
FJ_DEVICE void store_rows(const Rows& tensor, const Destination& to, const float (&values)[N],
                          bool add) {
  if (Config::kOutType != FloatType::fp32 && tensor.type != FloatType::fp32) {
    store_16_bit<Width, Stripes>(tensor, to, values);
  } else if (add) {
    for_each_pair<Width, Stripes>(
        tensor, to, [&](float* pair, int i) { reduce_add(pair, values[i], values[i + 1]); });
  } else {
    for_each_pair<Width, Stripes>(tensor, to, [&](float* pair, int i) {
      *reinterpret_cast<Floats2*>(pair) = {values[i], values[i + 1]};
    });
  }
}

template <int Width, int Stripes = 1, int N>
FJ_DEVICE void store_gradient(const Rows& tensor, const Destination& to, float (&values)[N],
                              float factor, bool add) {
  scale_rows(values, for_rows([&](int) { return factor; }));
  store_rows<Width, Stripes>(tensor, to, values, add);
}

}  // namespace fj
