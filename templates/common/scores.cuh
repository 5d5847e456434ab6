// A thread's share of one step's scores: where each lies, and whether the mask lets it through.
#pragma once

#include "common/fragment.cuh"
#include "common/step.cuh"

namespace fj {

constexpr int kScores = kTileColumns / 2;
constexpr int kScoresInRow = kScores / 2;

// A bit for each score.
struct Visibility {
  static_assert(kScoresInRow < 64);
  u64 rows[2] = {~0ULL, ~0ULL};

  FJ_DEVICE bool operator[](int i) const { return (rows[half_of(i)] >> place_of(i) & 1) != 0; }

  FJ_DEVICE void replace_hidden(float (&values)[kScores], float filler) const {
    FJ_UNROLL
    for (int i = 0; i < kScores; ++i) values[i] = (*this)[i] ? values[i] : filler;
  }
};

class ScorePlaces {
 public:
  // `tile_row` is the thread's first row within the tile.
  FJ_DEVICE ScorePlaces(const Step& step, const Bindings& bindings, int tile_row)
      : at(step.context(bindings)),
        step_(step),
        dropout_(step.dropout),
        row_(step.rows.position + tile_row),
        column_(step.columns.position + first_column()) {}

  FJ_DEVICE int q(int i) const {
    return Config::kKeysOuter ? column(place_of(i)) : row(half_of(i));
  }
  FJ_DEVICE int kv(int i) const {
    return Config::kKeysOuter ? row(half_of(i)) : column(place_of(i));
  }

  FJ_DEVICE bool survives_dropout(const Problem& problem, int i) const {
    return !Config::kDropout || dropout_.keeps(problem.dropout, q(i), kv(i));
  }

  FJ_DEVICE Visibility visibility(u32 flags) const {
    Visibility visible;
    FJ_UNROLL
    for (int half = 0; half < 2; ++half) {
      const Interval seen = step_.limits.seen_by_any({row(half), row(half)});
      visible.rows[half] = places_before(seen.max + 1) & ~places_before(seen.min);
    }
    if (Variant::kHasResidual && (flags & Step::kCutByResidual) != 0) apply_residual(visible);
    return visible;
  }

  const Context at;

 private:
  FJ_DEVICE int row(int half) const { return row_ + 8 * half; }
  FJ_DEVICE int column(int place) const { return column_ + column_at(place); }

  FJ_DEVICE u64 places_before(int position) const {
    const int columns = clamped(position - column_, 0, kTileColumns);
    return (1ULL << (columns / 8 * 2 + least(columns % 8, 2))) - 1;
  }

  // A few places at a time: unrolled whole, the mask's loads would push the accumulators out.
  FJ_DEVICE void apply_residual(Visibility& visible) const {
    constexpr int kBatch = kScoresInRow % 8 == 0 ? 8 : 4;
    FJ_NO_UNROLL
    for (int first = 0; first < kScoresInRow; first += kBatch) {
      FJ_UNROLL
      for (int half = 0; half < 2; ++half) {
        u32 hidden = 0;
        FJ_UNROLL
        for (int place = 0; place < kBatch; ++place) {
          const int other = column(place) + 4 * first;
          const bool shown = Config::kKeysOuter ? Variant::visible(at, other, row(half))
                                                : Variant::visible(at, row(half), other);
          hidden |= shown ? 0 : 1U << place;
        }
        visible.rows[half] &= ~(u64{hidden} << first);
      }
    }
  }

  const Step& step_;
  const DropoutPattern dropout_;
  const int row_;
  const int column_;
};

// Where the rows that an item holds go, for the thread whose first is `tile_row`.
FJ_DEVICE Destination destination_of(const Step& step, int tile_row) {
  return {step.batch_entry, step.rows.row + tile_row, Config::kKeysOuter ? step.kv_head : step.head,
          step.stored_rows - tile_row};
}

}  // namespace fj
