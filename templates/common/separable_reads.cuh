// Reads in which each index is a term of the query plus a term of the key, such as
// table[y[q] - y[kv], x[q] - x[kv]]. An element's address is then such a sum too, unless an index
// that has both terms is negative or clamped.
#pragma once

#include "common/scores.cuh"

namespace fj {

// Of a warp's scores in one step.
struct SeparateOffsets {
  PerRow<i64> rows;
  int columns[kColumnsInLane];
  bool are_exact;  // the same for the whole warp

  // The whole warp calls these two.
  FJ_DEVICE int column(int place) const {
    return shuffle(columns[Layout::column_at(place) / kWarpThreads], owner_of(place));
  }
  // `column` counts from the warp's first, and each lane may ask for another.
  FJ_DEVICE int any_column(u32 column) const {
    int found = 0;
    FJ_UNROLL
    for (int i = 0; i < kColumnsInLane; ++i) {
      const int offset = shuffle(columns[i], column % kWarpThreads);
      found = column / kWarpThreads == i ? offset : found;
    }
    return found;
  }
};

// Splits offset(q, kv). `Read` has kInput, indices(at, q, kv), and in kJointAxes a bit for each
// index with both terms. The whole warp calls.
template <class Read>
FJ_DEVICE SeparateOffsets separate(const ScorePlaces& places, auto offset) {
  const Context at = places.context(0);
  // Positions beyond the end would lead out of a table that is just large enough.
  const auto call = [&](auto function, int row, int column) {
    return function(least(Config::kKeysOuter ? column : row, at.q_len - 1),
                    least(Config::kKeysOuter ? row : column, at.kv_len - 1));
  };
  const auto of_row = [&](auto function, int r) {
    return call(function,
                places.warp_row() + lane_index() / Layout::kLanesInRow + Layout::row_at(r),
                places.warp_column());
  };
  const auto of_column = [&](auto function, int i) {
    return call(function, places.warp_row(),
                places.warp_column() + i * kWarpThreads + lane_index());
  };

  SeparateOffsets found{for_rows([&](int r) { return of_row(offset, r); })};
  const i64 corner = shuffle(found.rows[0], 0);
  bool fails = false;
  FJ_UNROLL
  for (int i = 0; i < kColumnsInLane; ++i) {
    const i64 distance = of_column(offset, i) - corner;
    found.columns[i] = static_cast<int>(distance);
    fails |= found.columns[i] != distance;
  }
  FJ_UNROLL
  for (int axis = 0; axis < kMaxInputRank; ++axis) {
    if ((Read::kJointAxes >> axis & 1) == 0) continue;
    const u32 size = at.bindings.inputs[Read::kInput].sizes[axis];
    const auto index = [&](int q, int kv) {
      const u64 value = Read::indices(at, q, kv).at[axis];
      fails |= value >= size;
      return static_cast<u32>(value);
    };
    u32 low = size;
    u32 high = 0;
    FJ_UNROLL
    for (int i = 0; i < kColumnsInLane; ++i) {
      const u32 own = of_column(index, i);
      low = own < low ? own : low;
      high = own > high ? own : high;
    }
    const PerRow<u32> rows = for_rows([&](int r) { return of_row(index, r); });
    const u32 first = shuffle(rows[0], 0);
    low = warp_min(low) - first;
    high = warp_max(high) - first;
    FJ_UNROLL
    for (const u32 row : rows.at) fails |= (row + low >= size) | (row + high >= size);
  }
  found.are_exact = !any_lane(fails);
  return found;
}

// Those of a score function. `Values` has their number, the bytes of their widest element, and
// for_each_separable(visit). Each `Read` also has kIndex, Storage, offset(at, q, kv) and
// give(values, x).
template <class Values>
class SeparableReads {
  static constexpr int kCount = greatest(Values::kNumSeparable, 1);

 public:
  struct alignas(8) Copies {
    char at[kCount][kScores * Values::kSeparableBytes];
  };

  FJ_DEVICE void fetch(const ScorePlaces& places) {
    Values::for_each_separable([&]<class Read>(Read) {
      const Context at = places.context(0);
      SeparateOffsets& offsets = offsets_[Read::kIndex];
      offsets = separate<Read>(places, [&](int q, int kv) { return Read::offset(at, q, kv); });
      rows_[Read::kIndex] =
          for_rows([&](int r) -> const void* { return first_element<Read>(at) + offsets.rows[r]; });
    });
  }

  // Where the sums do not hold, a loop copies the elements to local memory, where they do.
  FJ_DEVICE void settle(const ScorePlaces& places, Copies& copies) {
    Values::for_each_separable([&]<class Read>(Read) {
      using Stored = typename Read::Storage::Stored;
      SeparateOffsets& offsets = offsets_[Read::kIndex];
      if (offsets.are_exact) return;
      auto* const own = reinterpret_cast<Stored*>(copies.at[Read::kIndex]);
      FJ_NO_UNROLL
      for (u32 n = 0; n < kScores; ++n) {
        const int i = Layout::element_at(n / kScoresInRow, n % kScoresInRow);
        const Context at = places.context(0);
        own[n] =
            load_read_only(first_element<Read>(at) + Read::offset(at, places.q(i), places.kv(i)));
      }
      rows_[Read::kIndex] = for_rows([&](int r) -> const void* { return own + r * kScoresInRow; });
      FJ_UNROLL
      for (int i = 0; i < kColumnsInLane; ++i)
        offsets.columns[i] = Layout::place_of_column(i * kWarpThreads + lane_index());
    });
  }

  // In the order of the places, and of the rows within each.
  FJ_DEVICE void give(Values& values, int row, int place) {
    Values::for_each_separable([&]<class Read>(Read) {
      using Stored = typename Read::Storage::Stored;
      if (row == 0) column_[Read::kIndex] = offsets_[Read::kIndex].column(place);
      const auto* elements = static_cast<const Stored*>(rows_[Read::kIndex][row]);
      Read::give(values, Read::Storage::decode(elements[column_[Read::kIndex]]));
    });
  }

 private:
  template <class Read>
  FJ_DEVICE static auto first_element(const Context& at) {
    return static_cast<const typename Read::Storage::Stored*>(
        at.bindings.inputs[Read::kInput].data);
  }

  SeparateOffsets offsets_[kCount];
  PerRow<const void*> rows_[kCount];
  int column_[kCount];
};

}  // namespace fj
