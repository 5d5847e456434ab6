// The gradient of a read such as bias[q, kv] in one step, whose terms each have an element of their
// own.
#pragma once

#include "common/mma_store.cuh"
#include "common/scores.cuh"

namespace fj {

// element(q, kv) is a term's place in the gradient: a part for its query plus one for its key.
// The whole warp calls each function.
template <class Element>
class TileGradient {
 public:
  FJ_DEVICE TileGradient(const ScorePlaces& places, const float* terms, Element element)
      : places_(places), terms_(terms), element_(element) {}

  FJ_DEVICE void add_to(float* gradient) const {
    const bool in_lines = for_each_line<2>(gradient, [&](float* line, int row, bool exists) {
      FJ_UNROLL
      for (int place = 0; place < kScoresInRow; place += 2) {
        if (exists)
          reduce_add(line + Layout::first_column() + Layout::column_at(place), term(row, place),
                     term(row, place + 1));
      }
    });
    if (in_lines) return;
    for_each_element(gradient, [](bool, float* element, float term) {
      reduce_add_if(term != 0, element, term);
    });
  }

  template <FloatType Type>
  FJ_DEVICE void store_in(void* gradient) const {
    using Stored = If<Type == FloatType::fp32, u32, unsigned short>;
    constexpr int kAtOnce = Type == FloatType::fp32 ? 2 : 8;
    auto* const first = static_cast<Stored*>(gradient);
    if (for_each_line<kAtOnce>(first, [&](Stored* line, int row, bool exists) {
          store_line<Type>(line, row, exists);
        }))
      return;
    for_each_element(first, [](bool exists, Stored* element, float term) {
      if constexpr (Type == FloatType::fp32) {
        store_if(exists, element, bits_of(term));
      } else {
        store_if(exists, element, static_cast<Stored>(pack<Type>(term, 0.0F)));
      }
    });
  }

 private:
  FJ_DEVICE float term(int row, int place) const { return terms_[Layout::element_at(row, place)]; }
  FJ_DEVICE i64 element_at(int row, int column) const {
    return Config::kKeysOuter ? element_(column, row) : element_(row, column);
  }
  FJ_DEVICE int position_of(int row) const {
    return places_.warp_row() + lane_index() / Layout::kLanesInRow + Layout::row_at(row);
  }
  FJ_DEVICE bool has_row(int row) const {
    return position_of(row) < places_.step().rows.position + places_.step().stored_rows;
  }
  // From the warp's first on.
  FJ_DEVICE int num_columns() const {
    const TileSide& columns = places_.step().columns;
    return columns.position + columns.loaded - places_.warp_column();
  }

  // Where the rows are queries, a row's elements mostly lie side by side, aligned to so many. Then
  // calls visit(the first, row, whether the row exists) for each row, and returns true.
  template <int Alignment, class Stored>
  FJ_DEVICE bool for_each_line(Stored* first, auto visit) const {
    if (Config::kKeysOuter) return false;
    const int column = places_.warp_column();
    const PerRow<Stored*> lines =
        for_rows([&](int row) { return first + element_at(position_of(row), column); });
    const int ahead = lane_index() == 0 ? 1 : kWarpColumns - 1;
    const bool is_line = first + element_at(position_of(0), column + ahead) == lines[0] + ahead;
    const bool fails = any_row([&](int row) {
      return !is_line || reinterpret_cast<u64>(lines[row]) % (Alignment * sizeof(Stored)) != 0;
    });
    if (fails || num_columns() < kWarpColumns) return false;
    FJ_UNROLL
    for (int row = 0; row < Layout::kRows; ++row) visit(lines[row], row, has_row(row));
    return true;
  }

  template <FloatType Type>
  FJ_DEVICE void store_line(void* line, int row, bool exists) const {
    if constexpr (Type == FloatType::fp32) {
      FJ_UNROLL
      for (int place = 0; place < kScoresInRow; place += 2) {
        if (exists)
          static_cast<Floats2*>(line)[(Layout::first_column() + Layout::column_at(place)) / 2] = {
              term(row, place), term(row, place + 1)};
      }
    } else {
      constexpr int kChunks = kWarpColumns / 8;
      Words4 blocks[(kChunks + 3) / 4] = {};
      FJ_UNROLL
      for (int i = 0; i < kChunks; ++i)
        blocks[i / 4].at[i % 4] = pack<Type>(term(row, 2 * i), term(row, 2 * i + 1));
      transpose_in_row(blocks);
      FJ_UNROLL
      for (int i = 0; i < kChunks; i += 4) {
        const int chunk = i + lane_index() % Layout::kLanesInRow;
        if (exists && chunk < kChunks) static_cast<Words4*>(line)[chunk] = blocks[i / 4];
      }
    }
  }

  // Calls visit(whether it exists, its element, the term) for each term.
  template <class Stored>
  FJ_DEVICE void for_each_element(Stored* first, auto visit) const {
    constexpr int kRound = kWarpThreads / Layout::kLanesInRow;
    const int top = places_.warp_row();
    const int left = places_.warp_column();
    const PerRow<i64> rows = for_rows(
        [&](int row) { return element_at(position_of(row), left) - element_at(top, left); });
    const PerRow<int> columns = for_rows(
        [&](int row) { return has_row(row) ? num_columns() - Layout::first_column() : 0; });
    FJ_UNROLL
    for (int place = 0; place < kScoresInRow; place += kRound) {
      const auto own = reinterpret_cast<u64>(
          first + element_at(top, left + Layout::column_at(place) + lane_index()));
      FJ_UNROLL
      for (int next = place; next < least(place + kRound, kScoresInRow); ++next) {
        auto* const start = reinterpret_cast<Stored*>(shuffle(own, owner_of(next)));
        FJ_UNROLL
        for (int row = 0; row < Layout::kRows; ++row) {
          visit(Layout::column_at(next) < columns[row], start + rows[row], term(row, next));
        }
      }
    }
  }

  const ScorePlaces& places_;
  const float* const terms_;
  const Element element_;
};

}  // namespace fj
