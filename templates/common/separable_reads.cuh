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

// A table for each query, such as table[q, kv / width] or table[q, kv % width], has a line of its
// own for each of a warp's rows, and a load takes a turn in L1 for each line. So this loads a run
// of columns at a time, with as few loads as their offsets allow. The whole warp calls.
template <int Bytes>
class ColumnRuns {
 public:
  static constexpr int kColumns = 16;
  static constexpr int kPlaces = kColumns / Layout::kLanesInRow;

  FJ_DEVICE void survey(const SeparateOffsets& offsets, const PerRow<const void*>& rows, u32 size) {
    bool breaks_pair = false;
    FJ_UNROLL
    for (const void* row : rows.at) breaks_pair |= reinterpret_cast<u64>(row) % (2 * size) != 0;
    FJ_UNROLL
    for (int i = 0; i < kColumnsInLane; ++i) {
      const int own = offsets.columns[i];
      const bool wraps = i > 0 && lane_index() == kWarpThreads - 1;
      const int left = shuffle(wraps ? offsets.columns[i - (i > 0)] : own, lane_index() - 1);
      changes_[i] = ballot(own != left);
      breaks_pair |= lane_index() % 2 == 0 ? own % 2 != 0 : own != left + 1;
    }
    has_pairs_ = !any_lane(breaks_pair);
  }

  // In the order of the places, and of the rows within each.
  template <class Stored>
  FJ_DEVICE Stored take(const SeparateOffsets& offsets, const PerRow<const void*>& rows, int row,
                        int place) {
    if (place % kPlaces == 0 && row == 0) load<Stored>(offsets, rows, place);
    return reinterpret_cast<Stored*>(values_[row])[place % kPlaces];
  }

 private:
  template <class Stored>
  FJ_DEVICE void load(const SeparateOffsets& offsets, const PerRow<const void*>& rows, int first) {
    struct alignas(2 * sizeof(Stored)) Pair {
      Stored at[2];
    };
    const auto element = [&](int row, int column) {
      return static_cast<const Stored*>(rows[row]) + column;
    };
    const auto own = [&](int row) { return reinterpret_cast<Stored*>(values_[row]); };
    const u32 changes = changes_in(first);
    if (first > 0 && (changes | changes_in(first - kPlaces) >> 1) == 0) return;
    if (changes >> 1 == 0) {
      const int column = offsets.column(first);
      FJ_UNROLL
      for (int i = 0; i < Layout::kRows * kPlaces; ++i) {
        own(i / kPlaces)[i % kPlaces] = *element(i / kPlaces, column);
      }
    } else if (has_pairs_) {
      FJ_UNROLL
      for (int i = 0; i < kPlaces; i += 2) {
        const int column = offsets.column(first + i);
        FJ_UNROLL
        for (int row = 0; row < Layout::kRows; ++row) {
          const Pair pair = *reinterpret_cast<const Pair*>(element(row, column));
          own(row)[i] = pair.at[0];
          own(row)[i + 1] = pair.at[1];
        }
      }
    } else {
      FJ_UNROLL
      for (int i = 0; i < kPlaces; ++i) {
        const int column = offsets.column(first + i);
        FJ_UNROLL
        for (int row = 0; row < Layout::kRows; ++row) own(row)[i] = *element(row, column);
      }
    }
  }

  // A bit for each column of a run whose offset is not that of the column before.
  FJ_DEVICE u32 changes_in(int first) const {
    const int column = Layout::column_at(greatest(first, 0));
    return changes_[column / kWarpThreads] >> column % kWarpThreads & ((1U << kColumns) - 1);
  }

  u32 changes_[kColumnsInLane];
  bool has_pairs_;
  alignas(8) char values_[Layout::kRows][kPlaces * Bytes];
};

// Those of a score function. `Values` has their number, the bytes of their widest element, and
// for_each_separable(visit). Each `Read` also has kIndex, Storage, offset(at, q, kv) and
// give(values, x).
template <class Values>
class SeparableReads {
  static constexpr int kCount = greatest(Values::kNumSeparable, 1);

 public:
  struct alignas(16) Copies {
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
      if (!offsets.are_exact) copy<Read>(places, copies);
      if (kTakesRuns<Read>)
        runs_[Read::kIndex].survey(offsets, rows_[Read::kIndex], sizeof(Stored));
    });
  }

  // In the order of the places, and of the rows within each.
  FJ_DEVICE void give(Values& values, int row, int place) {
    Values::for_each_separable([&]<class Read>(Read) {
      using Stored = typename Read::Storage::Stored;
      if constexpr (kTakesRuns<Read>) {
        const Stored stored = runs_[Read::kIndex].template take<Stored>(
            offsets_[Read::kIndex], rows_[Read::kIndex], row, place);
        return Read::give(values, Read::Storage::decode(stored));
      }
      if (row == 0) column_[Read::kIndex] = offsets_[Read::kIndex].column(place);
      const auto* elements = static_cast<const Stored*>(rows_[Read::kIndex][row]);
      Read::give(values, Read::Storage::decode(elements[column_[Read::kIndex]]));
    });
  }

 private:
  template <class Read>
  static constexpr bool kTakesRuns = !Config::kKeysOuter && Read::kJointAxes == 0;

  template <class Read>
  FJ_DEVICE void copy(const ScorePlaces& places, Copies& copies) {
    using Stored = typename Read::Storage::Stored;
    SeparateOffsets& offsets = offsets_[Read::kIndex];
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
  }

  template <class Read>
  FJ_DEVICE static auto first_element(const Context& at) {
    return static_cast<const typename Read::Storage::Stored*>(
        at.bindings.inputs[Read::kInput].data);
  }

  SeparateOffsets offsets_[kCount];
  PerRow<const void*> rows_[kCount];
  int column_[kCount];
  ColumnRuns<Values::kSeparableBytes> runs_[kCount];
};

}  // namespace fj
