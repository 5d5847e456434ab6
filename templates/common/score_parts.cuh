// The parts of a score function that do not vary with both query and key. A warp finds each once
// for its row, column or diagonal while the products run, and its lanes pass them round.
#pragma once

#include "common/separable_reads.cuh"
#include "common/staged_tile.cuh"

namespace fj {

// For a real loop, which takes them to local memory. The compiler would put another array of the
// same size in the same place, and so take that out of its registers.
using LocalScores = float[kScores + 1];

// A warp's pair on the diagonal that lies so many columns to the right of its first row's.
struct DiagonalPair {
  int q, kv;

  FJ_DEVICE DiagonalPair(const ScorePlaces& places, int offset) {
    const int ahead = places.warp_column() - places.warp_row() + offset;
    kv = greatest(Config::kKeysOuter ? -ahead : ahead, 0);
    q = greatest(Config::kKeysOuter ? ahead : -ahead, 0);
  }
};

// `Values` has a member for each part, and for each axis find_*(), which computes its members, and
// take_*(from, change), which copies them.
template <class Values>
class ScoreParts {
  static_assert(Layout::kRows == 2 && Layout::row_at(1) == Layout::column_at(2));

 public:
  // All but a tile, for which there is fetch_bias().
  FJ_DEVICE void fetch(const ScorePlaces& places) {
    const Context at = places.context(0);
    FJ_UNROLL
    for (int r = 0; r < Layout::kRows; ++r) {
      const int i = Layout::element_at(r, 0);
      rows_[r].find_uniform(at, 0, 0);
      find(rows_[r], Config::kKeysOuter, at, Config::kKeysOuter ? places.kv(i) : places.q(i));
    }
    FJ_UNROLL
    for (int i = 0; i < kColumnsInLane; ++i) {
      find(columns_[i], !Config::kKeysOuter, at,
           places.warp_column() + i * kWarpThreads + lane_index());
    }
    FJ_UNROLL
    for (int i = 0; i < kWindows; ++i) {
      const DiagonalPair pair(places, i * kWindowStep + lane_index() - 15);
      diagonals_[i].find_diagonal(at, pair.q, pair.kv);
    }
    separable_.fetch(places);
  }

  // Calls use(i, compute(i, scores[i], its Values)) for each score. A bulky function would take
  // minutes to compile once for each, so it gets a real loop, through local memory.
  template <class Compute, class Use>
  FJ_DEVICE void for_each(const ScorePlaces& places, const float (&scores)[kScores],
                          Compute compute, Use use) {
    if constexpr (Variant::kBulkyScore) {
      LocalScores copies;
      decltype(compute(0, 0.0F, Values{})) results[kScores + 1];
      FJ_UNROLL
      for (int i = 0; i < kScores; ++i) copies[i] = scores[i];
      FJ_NO_UNROLL
      for (int i = 0; i < kScores; ++i) results[i] = compute(i, copies[i], Values{});
      FJ_UNROLL
      for (int i = 0; i < kScores; ++i) use(i, results[i]);
    } else {
      typename SeparableReads<Values>::Copies copies;
      separable_.settle(places, copies);
      tile_.await();
      // The second row's diagonals are those that the first had two places earlier.
      Values diagonals[kScoresInRow + 2] = {diagonal(0), diagonal(1)};
      FJ_UNROLL
      for (int place = 0; place < kScoresInRow; ++place) {
        Values column;
        take_column(column, columns_[Layout::column_at(place) / kWarpThreads],
                    [&](auto x) { return shuffle(x, owner_of(place)); });
        diagonals[place + 2] = diagonal(place + 2);
        FJ_UNROLL
        for (int r = 0; r < Layout::kRows; ++r) {
          const auto same = [](auto x) { return x; };
          Values values = rows_[r];
          take_column(values, column, same);
          values.take_diagonal(diagonals[place + 2 - 2 * r], same);
          values.take_tile(tile_.take(r, place));
          separable_.give(values, r, place);
          const int i = Layout::element_at(r, place);
          use(i, compute(i, scores[i], values));
        }
      }
    }
  }

 private:
  // A thread's lanes reach 14 diagonals for one place, so windows of 32 overlap by a group of 8.
  static constexpr int kWindowStep = 24;
  static constexpr int kWindows = kWarpColumns / kWindowStep + 1;

  FJ_DEVICE static void find(Values& values, bool of_key, const Context& at, int position) {
    of_key ? values.find_key(at, 0, position) : values.find_query(at, position, 0);
  }
  FJ_DEVICE static void take_column(Values& to, const Values& from, auto change) {
    Config::kKeysOuter ? to.take_query(from, change) : to.take_key(from, change);
  }

  // That of the second row at this place.
  FJ_DEVICE Values diagonal(int place) const {
    const int column = Layout::column_at(place);
    const int owner =
        column % kWindowStep + Layout::first_column() + 7 - lane_index() / Layout::kLanesInRow;
    Values values;
    values.take_diagonal(diagonals_[column / kWindowStep],
                         [&](auto x) { return shuffle(x, owner); });
    return values;
  }

  Values rows_[Layout::kRows];
  Values columns_[kColumnsInLane];
  Values diagonals_[kWindows];
  StagedTile<typename Values::Tile> tile_;
  SeparableReads<Values> separable_;
};

// Replaces products by their scores.
FJ_DEVICE void apply_score_function(float (&scores)[kScores], const ScorePlaces& places,
                                    ScoreParts<Variant::ScoreValues>& parts, float scale) {
  parts.for_each(
      places, scores,
      [&](int i, float product, const auto& values) {
        return Variant::score(places.context(i), product, scale, places.q(i), places.kv(i), values);
      },
      [&](int i, float score) { scores[i] = score; });
}

}  // namespace fj
