// The gradient of a separable read in one step. Which of a warp's terms share an element depends on
// values such as an image's width, so the warp looks at their offsets.
#pragma once

#include "common/fragment_sums.cuh"
#include "common/gradient_terms.cuh"
#include "common/separable_reads.cuh"

namespace fj {

// The whole warp calls each function.
class SeparableGradient {
 public:
  FJ_DEVICE SeparableGradient(const InputGradient& gradient, const float* terms,
                              const SeparateOffsets& offsets)
      : gradient_(gradient),
        terms_(terms),
        offsets_(offsets),
        corner_(shuffle(offsets.rows[0], 0)),
        row_step_(shuffle(offsets.rows[0], Layout::kLanesInRow) - corner_) {}

  // False if it has added nothing.
  FJ_DEVICE bool deliver() const {
    if (!offsets_.are_exact) return false;
    const bool has_even_rows = !any_row([&](int r) {
      const int row = lane_index() / Layout::kLanesInRow + Layout::row_at(r);
      return offsets_.rows[r] != corner_ + row * row_step_;
    });
    if (has_even_rows && row_step_ == 0) {
      add_columns();
    } else if (has_even_rows && squares_have_diagonals()) {
      add_diagonals();
    } else if (!Config::kExactSums) {
      add_each();
    } else {
      return false;
    }
    return true;
  }

 private:
  static constexpr int kSquare = 16;
  static constexpr int kPlacesInSquare = kSquare / Layout::kLanesInRow;

  FJ_DEVICE float term(int row, int place) const { return terms_[Layout::element_at(row, place)]; }

  FJ_DEVICE void add_columns() const {
    float sums[kScoresInRow];
    FJ_UNROLL
    for (int place = 0; place < kScoresInRow; ++place)
      sums[place] = term(0, place) + term(1, place);
    ColumnSums<kScoresInRow>::run(sums, [&](u32 place, float sum) {
      add_term(gradient_,
               corner_ + offsets_.any_column(Layout::first_column() + Layout::column_at(place)),
               sum);
    });
  }

  // Whether in each square of the warp's scores, a step to the right undoes a step down.
  FJ_DEVICE bool squares_have_diagonals() const {
    const int inside = lane_index() % kSquare;
    bool differs = kWarpColumns % kSquare != 0;
    FJ_UNROLL
    for (const int column : offsets_.columns)
      differs |= column + inside * row_step_ != shuffle(column, lane_index() - inside);
    return !any_lane(differs);
  }

  FJ_DEVICE void add_diagonals() const {
    FJ_UNROLL
    for (int first = 0; first + kPlacesInSquare <= kScoresInRow; first += kPlacesInSquare) {
      float slots[kPlacesInSquare + 2];
      FJ_UNROLL
      for (float& slot : slots) slot = -0.0F;  // adds nothing
      FJ_UNROLL
      for (int i = 0; i < Layout::kRows * kPlacesInSquare; ++i) {
        const int row = Layout::row_of(i), place = Layout::place_of(i);
        slots[diagonal_slot(row, place)] += term(row, first + place);
      }
      const i64 square = corner_ + offsets_.any_column(Layout::column_at(first));
      sum_diagonals<kPlacesInSquare>(slots, [&](int diagonal, float sum) {
        add_term(gradient_, square - diagonal * row_step_, sum);
      });
    }
  }

  // A thread's two terms on a diagonal often share an element even so.
  FJ_DEVICE void add_each() const {
    int columns[kScoresInRow];
    FJ_UNROLL
    for (int slot = 0; slot < kScoresInRow + 2; ++slot) {
      const bool has_first = slot >= 2;
      const bool has_second = slot < kScoresInRow;
      if (has_second) columns[slot] = offsets_.column(slot);
      const i64 first = has_first ? offsets_.rows[0] + columns[slot - 2] : -1;
      const i64 second = has_second ? offsets_.rows[1] + columns[slot] : -1;
      const float own = has_first ? term(0, slot - 2) : 0;
      if (first != second) add_term(gradient_, first, own);
      if (has_second) add_term(gradient_, second, term(1, slot) + (first == second ? own : 0));
    }
  }

  const InputGradient& gradient_;
  const float* const terms_;
  const SeparateOffsets offsets_;
  const i64 corner_;
  const i64 row_step_;
};

}  // namespace fj
