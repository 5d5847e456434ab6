// How a matrix product's result lies in registers. A warp holds 16 rows. In each group of 8 columns
// a lane holds two neighbours in row lane / 4, and then the same two 8 rows further down.
#pragma once

#include "common/arithmetic.cuh"
#include "common/tensor.cuh"
#include "ptx/memory.cuh"
#include "ptx/warp.cuh"

namespace fj {

// Which of the thread's two rows element i is in.
constexpr int half_of(int i) { return i / 2 % 2; }
// Element i's place among those of its row, and back.
constexpr int place_of(int i) { return i / 4 * 2 + i % 2; }
constexpr int element_at(int half, int place) { return place / 2 * 4 + half * 2 + place % 2; }
// Counted from the thread's first column.
constexpr int column_at(int place) { return place / 2 * 8 + place % 2; }

FJ_DEVICE int warp_in_group() { return thread_index() / kWarpThreads % 4; }
// Within the 64 rows of a warpgroup; the other row is 8 further.
FJ_DEVICE int first_row() { return warp_in_group() * 16 + lane_index() / 4; }
FJ_DEVICE int first_column() { return lane_index() % 4 * 2; }

// Over the four lanes that share a row.
FJ_DEVICE float row_max(float x) {
  x = fmaxf(x, shuffle_xor(x, 1));
  return fmaxf(x, shuffle_xor(x, 2));
}
FJ_DEVICE float row_sum(float x) {
  x += shuffle_xor(x, 1);
  return x + shuffle_xor(x, 2);
}

// Puts neighbours i and i + 1 of a result in the next product's left operand, which lies alike.
template <FloatType Type>
FJ_DEVICE void set_pair(u32* operand, int i, float first, float second) {
  if constexpr (Type == FloatType::fp32) {
    operand[i] = bits_of(first);
    operand[i + 1] = bits_of(second);
  } else {
    operand[i / 2] = pack<Type>(first, second);
  }
}

template <int N>
FJ_DEVICE void to_operand(u32 (&operand)[N * bytes_of(Config::kWeightType) / 4],
                          const float (&values)[N]) {
  FJ_UNROLL
  for (int i = 0; i < N; i += 2)
    set_pair<Config::kWeightType>(operand, i, values[i], values[i + 1]);
}

template <int N>
FJ_DEVICE void scale_rows(float (&values)[N], const float (&factors)[2]) {
  FJ_UNROLL
  for (int i = 0; i < N; ++i) values[i] *= factors[half_of(i)];
}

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

// Warps that share a result's rows may take its columns in stripes, in turn.
constexpr int kStripe = 32;
// How many columns each of `groups` warps then has, and where they lie, counted from its first.
constexpr int striped_width(int width, int groups) {
  return groups == 1 ? width : round_up(width, groups * kStripe) / groups;
}
constexpr int striped_column(int column, int groups) {
  return column / kStripe * groups * kStripe + column % kStripe;
}

// Where a thread's two rows of a result go.
struct Destination {
  int batch;
  int rows[2];  // in memory
  int heads[2];
  int end_row;
  int from_column = 0;

  FJ_DEVICE bool exists(int half) const { return rows[half] < end_row; }
  // The last stripes may lie beyond the width.
  template <int Width, int Stripes>
  FJ_DEVICE bool has_column(int column) const {
    return Stripes == 1 || Width % (Stripes * kStripe) == 0 || from_column + column < Width;
  }
  FJ_DEVICE float& number(const Rows& tensor, int half) const {
    return *row_of<float>(tensor, batch, rows[half], heads[half]);
  }
  template <class Element>
  FJ_DEVICE Element* in(const Rows& tensor, int half) const {
    return row_of<Element>(tensor, batch, rows[half], heads[half]) + from_column;
  }
};

template <int Width, int Stripes, int N>
FJ_DEVICE void store_16_bit(const Rows& tensor, const Destination& to, const float (&values)[N]) {
  constexpr int kGroups = striped_width(Width, Stripes) / 8;
  constexpr int kBlocks = Width > 32 ? 2 : 1;  // more at once would spill
  FJ_UNROLL
  for (int half = 0; half < 2; ++half) {
    Words4* chunks = reinterpret_cast<Words4*>(to.in<unsigned short>(tensor, half));
    FJ_UNROLL
    for (int first = 0; first < kGroups; first += 4 * kBlocks) {
      Words4 blocks[kBlocks] = {};
      FJ_UNROLL
      for (int j = 0; j < 4 * kBlocks && first + j < kGroups; ++j) {
        const int i = element_at(half, 2 * (first + j));
        blocks[j / 4].at[j % 4] = pack<Config::kOutType>(values[i], values[i + 1]);
      }
      transpose_in_row(blocks);
      FJ_UNROLL
      for (int block = 0; block < kBlocks; ++block) {
        const int chunk = first + 4 * block + lane_index() % 4;
        const int place = (first + 4 * block) * Stripes + lane_index() % 4;
        if (to.exists(half) && chunk < kGroups && to.has_column<Width, Stripes>(8 * place)) {
          chunks[place] = blocks[block];
        }
      }
    }
  }
}

// Calls visit(address, i) for each pair of neighbours i and i + 1 that an fp32 tensor has room for.
template <int Width, int Stripes = 1, class Visit>
FJ_DEVICE void for_each_pair(const Rows& tensor, const Destination& to, Visit visit) {
  FJ_UNROLL
  for (int half = 0; half < 2; ++half) {
    if (!to.exists(half)) continue;
    float* row = to.in<float>(tensor, half) + first_column();
    FJ_UNROLL
    for (int group = 0; group < striped_width(Width, Stripes) / 8; ++group) {
      const int column = striped_column(8 * group, Stripes);
      if (to.has_column<Width, Stripes>(column)) visit(row + column, element_at(half, 2 * group));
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

}  // namespace fj
