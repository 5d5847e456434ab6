// A thread's share of a matrix product's result, in whichever Layout.
#pragma once

#include "common/arithmetic.cuh"
#include "common/tensor.cuh"
#include "ptx/memory.cuh"
#include "ptx/warp.cuh"

namespace fj {

// A value for each of the thread's rows.
template <class T>
struct PerRow {
  T at[Layout::kRows];

  FJ_DEVICE T& operator[](int row) { return at[row]; }
  FJ_DEVICE const T& operator[](int row) const { return at[row]; }
  // For a row that is known only at run time; indexing would move the values to local memory.
  FJ_DEVICE T pick(int row) const {
    T value = at[Layout::kRows - 1];
    FJ_UNROLL
    for (int other = 0; other < Layout::kRows - 1; ++other)
      value = row == other ? at[other] : value;
    return value;
  }
};

template <class Make>
FJ_DEVICE auto for_rows(Make make) {
  PerRow<decltype(make(0))> values;
  FJ_UNROLL
  for (int row = 0; row < Layout::kRows; ++row) values[row] = make(row);
  return values;
}

// One answer for the whole warp.
template <class Test>
FJ_DEVICE bool any_row(Test test) {
  bool found = false;
  FJ_UNROLL
  for (int row = 0; row < Layout::kRows; ++row) found |= test(row);
  return any_lane(found);
}

// Over the lanes that share a row.
FJ_DEVICE float row_max(float x) {
  FJ_UNROLL
  for (int bit = 1; bit < Layout::kLanesInRow; bit *= 2) x = fmaxf(x, shuffle_xor(x, bit));
  return x;
}
FJ_DEVICE float row_sum(float x) {
  FJ_UNROLL
  for (int bit = 1; bit < Layout::kLanesInRow; bit *= 2) x += shuffle_xor(x, bit);
  return x;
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
FJ_DEVICE void scale_rows(float (&values)[N], const PerRow<float>& factors) {
  FJ_UNROLL
  for (int i = 0; i < N; ++i) values[i] *= factors[Layout::row_of(i)];
}

// Atomics cost by the 32-byte sector and by the instruction. So two lanes first trade numbers: of
// each pair that is `Distance` apart, the lower lane gets both first ones and the upper the second.
template <int Distance, int N>
FJ_DEVICE void trade(float (&sums)[N], int lane_bit, u32 lane) {
  const bool odd = (lane & lane_bit) != 0;
  FJ_UNROLL
  for (int i = 0; i < N; ++i) {
    if ((i & Distance) != 0) continue;
    const float got = shuffle_xor(odd ? sums[i] : sums[i + Distance], lane_bit);
    sums[i] = odd ? got : sums[i];
    sums[i + Distance] = odd ? sums[i + Distance] : got;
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

// Where a thread's rows of a result go.
struct Destination {
  int batch;
  PerRow<int> rows;  // in memory
  PerRow<int> heads;
  int end_row;
  int from_column = 0;

  FJ_DEVICE bool exists(int r) const { return rows[r] < end_row; }
  // The last stripes may lie beyond the width.
  template <int Width, int Stripes>
  FJ_DEVICE bool has_column(int column) const {
    return Stripes == 1 || Width % (Stripes * kStripe) == 0 || from_column + column < Width;
  }
  FJ_DEVICE float& number(const Rows& tensor, int r) const {
    return *row_of<float>(tensor, batch, rows[r], heads[r]);
  }
  template <class Element>
  FJ_DEVICE Element* in(const Rows& tensor, int r) const {
    return row_of<Element>(tensor, batch, rows[r], heads[r]) + from_column;
  }
};

// Calls visit(address, i) for each pair of neighbours i and i + 1 that an fp32 tensor has room for.
template <int Width, int Stripes = 1, class Visit>
FJ_DEVICE void for_each_pair(const Rows& tensor, const Destination& to, Visit visit) {
  FJ_UNROLL
  for (int r = 0; r < Layout::kRows; ++r) {
    if (!to.exists(r)) continue;
    float* row = to.in<float>(tensor, r) + Layout::first_column();
    FJ_UNROLL
    for (int group = 0; group < striped_width(Width, Stripes) / 8; ++group) {
      const int column = striped_column(8 * group, Stripes);
      if (to.has_column<Width, Stripes>(column))
        visit(row + column, Layout::element_at(r, 2 * group));
    }
  }
}

}  // namespace fj
