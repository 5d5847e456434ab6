// A thread's share of one step's scores: where each lies, and whether the mask lets it through.
#pragma once

#include "common/fragment.cuh"
#include "common/step.cuh"

namespace fj {

// Warps with the same rows may share a step's columns.
constexpr int kWarpColumns = kTileColumns / Config::kScoreGroups;
constexpr int kScores = kWarpColumns / 2;
constexpr int kScoresInRow = kScores / 2;
// Whether all that a step can hide is the keys beyond the last.
constexpr bool kOnlyEndCuts = !Variant::kHasMask && !Config::kKeysOuter;

// A bit for each score.
struct Visibility {
  static_assert(kScoresInRow < 64);
  static constexpr auto kAll = [] {
    if constexpr (kScoresInRow <= 32) {
      return ~0U;
    } else {
      return ~0ULL;
    }
  }();
  using Bits = decltype(+kAll);
  Bits rows[2] = {kAll, kAll};

  FJ_DEVICE bool any() const { return (rows[0] | rows[1]) != 0; }
  FJ_DEVICE bool operator[](int i) const { return (rows[half_of(i)] >> place_of(i) & 1) != 0; }

  FJ_DEVICE void replace_hidden(float (&values)[kScores], float filler) const {
    // In the order of the bits, which become predicates seven at a time.
    FJ_UNROLL
    for (int bit = 0; bit < kScores; ++bit) {
      const int i = element_at(bit / kScoresInRow, bit % kScoresInRow);
      values[i] = (*this)[i] ? values[i] : filler;
    }
  }
};

// Where a thread's two rows lie in an item. In decoding a tile has a row for each head of each
// query; otherwise its rows are positions of one head.
struct ThreadRows {
  int positions[2];
  int heads[2];
  int warp_column;  // the first that its warp has of a step's

  // `tile_row` is the thread's first row within the tile.
  FJ_DEVICE explicit ThreadRows(int tile_row, int packed_heads = 1, int warp_column = 0)
      : positions{tile_row / packed_heads, (tile_row + 8) / packed_heads},
        heads{tile_row % packed_heads, (tile_row + 8) % packed_heads},
        warp_column(warp_column) {}

  FJ_DEVICE Destination in(int batch, int head, int row, int count) const {
    return {batch,
            {row + positions[0], row + positions[1]},
            {head + heads[0], head + heads[1]},
            row + count};
  }
  // Of the rows that the step's item holds.
  FJ_DEVICE Destination in(const Step& step) const {
    return in(Config::kDecode || Config::kKeysOuter ? step.out_entry : step.batch_entry,
              Config::kKeysOuter ? step.kv_head : step.head, step.rows.row, step.stored_rows);
  }
};

class ScorePlaces {
 public:
  FJ_DEVICE ScorePlaces(const Step& step, const Bindings& bindings, const ThreadRows& rows)
      : step_(step),
        context_(step.context(bindings)),
        dropout_(step.dropout),
        rows_(rows),
        first_row_(step.rows.position),
        column_(step.columns.position + rows.warp_column + first_column()) {}

  FJ_DEVICE Context context(int i) const {
    Context at = context_;
    at.head += half_of(i) == 0 ? rows_.heads[0] : rows_.heads[1];
    return at;
  }
  FJ_DEVICE int q(int i) const {
    return Config::kKeysOuter ? column(place_of(i)) : row(half_of(i));
  }
  FJ_DEVICE int kv(int i) const {
    return Config::kKeysOuter ? row(half_of(i)) : column(place_of(i));
  }

  FJ_DEVICE bool survives_dropout(const Problem& problem, int i) const {
    return !Config::kDropout || dropout_.keeps(problem.dropout, q(i), kv(i));
  }

  // A shortcut for kOnlyEndCuts, which costs by how many keys are hidden.
  FJ_DEVICE void replace_beyond_end(float (&values)[kScores], float filler) const {
    constexpr int kPlacesAtOnce = kScoresInRow % 4 == 0 ? 4 : 2;
    const int in_warp = step_.columns.loaded - rows_.warp_column;
    const int in_lane = in_warp - first_column();
    FJ_UNROLL
    for (int first = kScoresInRow - kPlacesAtOnce; first >= 0; first -= kPlacesAtOnce) {
      FJ_UNROLL
      for (int i = 2 * first; i < 2 * (first + kPlacesAtOnce); ++i) {
        values[i] = column_at(place_of(i)) < in_lane ? values[i] : filler;
      }
      if (column_at(first) <= in_warp) break;
    }
  }

  FJ_DEVICE Visibility visibility(u32 flags) const {
    Visibility visible;
    if (kOnlyEndCuts) {
      // As in replace_beyond_end. Hiding the rows that are never stored would move their
      // neighbours' maxima, and so change bits.
      visible.rows[0] = visible.rows[1] =
          places_before(step_.columns.position + step_.columns.loaded);
      return visible;
    }
    const Limits limits = step_.limits;
    FJ_UNROLL
    for (int half = 0; half < 2; ++half) {
      const int at = row(half);
      const bool is_live = (limits.rows.min <= at) & (at <= limits.rows.max);
      const int first = greatest(limits.columns.min, at + limits.offsets.min);
      const int last = least(limits.columns.max, at + limits.offsets.max);
      const Visibility::Bits band = places_before(last + 1) & ~places_before(first);
      visible.rows[half] = is_live ? band : 0;
    }
    if (Variant::kHasResidual && (flags & Step::kCutByResidual) != 0) apply_residual(visible);
    return visible;
  }

 private:
  FJ_DEVICE int row(int half) const {
    return first_row_ + (half == 0 ? rows_.positions[0] : rows_.positions[1]);
  }
  FJ_DEVICE int column(int place) const { return column_ + column_at(place); }

  // Of every 8 columns from its first, a lane has two.
  FJ_DEVICE Visibility::Bits places_before(int position) const {
    const u32 columns = clamped(position - column_, 0, kWarpColumns);
    return static_cast<Visibility::Bits>(~(~0ULL << ((columns + 7) / 8 + (columns + 6) / 8)));
  }

  // A few places at a time: unrolled whole, the mask's loads would push the accumulators out. The
  // eight lanes with the same columns divide what is read for a column, so it all comes at once.
  FJ_DEVICE void apply_residual(Visibility& visible) const {
    constexpr int kShare = kScoresInRow <= 16 ? 2 : kScoresInRow <= 32 ? 4 : 8;
    constexpr int kBatch = kScoresInRow % 8 == 0 || kShare == 8 ? 8 : 4;
    Variant::ColumnReads own[kShare];
    FJ_UNROLL
    for (int place = 0; place < kShare; ++place) {
      own[place] = Variant::read_column(context_, column(place) + lane_index() / 4 * 4 * kShare);
    }
    FJ_NO_UNROLL
    for (int first = 0; first < kScoresInRow; first += kBatch) {
      u32 hidden[2] = {};
      FJ_UNROLL
      for (int place = 0; place < kBatch; ++place) {
        const int owner = (first / kShare + place / kShare) * 4 + lane_index() % 4;
        const auto reads = own[place % kShare].map([&](auto x) { return shuffle(x, owner); });
        const int other = column(place) + 4 * first;
        FJ_UNROLL
        for (int half = 0; half < 2; ++half) {
          const Context at = context(element_at(half, 0));
          const bool shown = Config::kKeysOuter ? Variant::visible(at, other, row(half), reads)
                                                : Variant::visible(at, row(half), other, reads);
          hidden[half] |= shown ? 0 : 1U << place;
        }
      }
      FJ_UNROLL
      for (int half = 0; half < 2; ++half)
        visible.rows[half] &= ~(Visibility::Bits{hidden[half]} << first);
    }
  }

  const Step& step_;
  const Context context_;
  const DropoutPattern dropout_;
  const ThreadRows rows_;
  const int first_row_;
  const int column_;
};

// Calls visit(i, scores[i]) for each score. A bulky function would take minutes to compile once for
// each, so it gets a real loop, and whatever `visit` indexes by i then lives in local memory.
template <class Visit>
FJ_DEVICE void for_each_score(const float (&scores)[kScores], Visit visit) {
  if constexpr (Variant::kBulkyScore) {
    float copies[kScores];
    FJ_UNROLL
    for (int i = 0; i < kScores; ++i) copies[i] = scores[i];
    FJ_NO_UNROLL
    for (int i = 0; i < kScores; ++i) visit(i, copies[i]);
  } else {
    FJ_UNROLL
    for (int i = 0; i < kScores; ++i) visit(i, scores[i]);
  }
}

}  // namespace fj
