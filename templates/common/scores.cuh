// A thread's share of one step's scores: where each lies, and whether the mask lets it through.
#pragma once

#include "common/cell_bits.cuh"
#include "common/gathered_queries.cuh"
#include "common/sequence.cuh"
#include "common/sorted_lists.cuh"

namespace fj {

// Warps with the same rows may share a step's columns.
constexpr int kWarpColumns = kTileColumns / Config::kScoreGroups;
constexpr int kScoresInRow = kWarpColumns / Layout::kLanesInRow;
constexpr int kScores = Layout::kRows * kScoresInRow;
// Whether all that a step can hide is the keys beyond the last.
constexpr bool kOnlyEndCuts = !Variant::kHasMask && !Config::kKeysOuter && !Config::kGathersKeys;

// Where a warp's lanes each find something for a column: how many each has, and which has a
// place's.
constexpr int kColumnsInLane = (kWarpColumns + kWarpThreads - 1) / kWarpThreads;
FJ_DEVICE int owner_of(int place) {
  return Layout::column_at(place) % kWarpThreads + Layout::first_column();
}

// A bit for each score.
struct Visibility {
  static_assert(kScoresInRow < 64);
  using Bits = If<kScoresInRow <= 32, u32, u64>;
  PerRow<Bits> rows = for_rows([](int) { return ~Bits{}; });

  FJ_DEVICE bool operator[](int i) const {
    return (rows[Layout::row_of(i)] >> Layout::place_of(i) & 1) != 0;
  }

  FJ_DEVICE void replace_hidden(float (&values)[kScores], float filler) const {
    // Under a window, a step of stacked heads often has nothing hidden between its two edges.
    constexpr int kEdge = Config::kEdgeKeys / Layout::kLanesInRow;
    if constexpr (kEdge > 0 && 2 * kEdge < kScoresInRow) {
      constexpr Bits kInner = (1ULL << (kScoresInRow - kEdge)) - (1ULL << kEdge);
      if (!any_row([&](int r) { return (rows[r] & kInner) != kInner; }))
        return replace_among(~kInner, values, filler);
    }
    replace_among(~Bits{}, values, filler);
  }

  FJ_DEVICE void replace_among(Bits places, float (&values)[kScores], float filler) const {
    // In the order of the bits, which become predicates seven at a time.
    FJ_UNROLL
    for (int bit = 0; bit < kScores; ++bit) {
      const int i = Layout::element_at(bit / kScoresInRow, bit % kScoresInRow);
      if ((places >> bit % kScoresInRow & 1) != 0 && !(*this)[i]) values[i] = filler;
    }
  }
};

FJ_DEVICE int packed_heads(const Walk& walk) {
  if (Config::kGathersRows) return kHeadsOfQuery;
  return Config::kPacksHeads ? walk.order.heads_per_item : 1;
}

// Where queries are gathered: these heads of an item's run. A missing head has no row.
FJ_DEVICE Destination heads_of_query(const Walk& walk, int batch, int row, int first_head,
                                     const PerRow<int>& heads) {
  const int last = walk.order.heads_per_item - 1;
  return {batch, for_rows([&](int r) { return heads[r] <= last ? row : row + 1; }),
          for_rows([&](int r) { return first_head + least(heads[r], last); }), row + 1};
}

// Where a thread's rows lie in an item. If heads are packed, a tile has a row for each head of each
// query; otherwise a warp's rows are positions of one head.
struct ThreadRows {
  PerRow<int> positions;
  PerRow<int> heads;
  int warp_column;  // the first that its warp has of a step's

  // `tile_row` is the thread's first row within the tile.
  FJ_DEVICE explicit ThreadRows(int tile_row, int packed_heads = 1, int warp_column = 0)
      : positions(for_rows([&](int r) { return (tile_row + Layout::row_at(r)) / packed_heads; })),
        heads(for_rows([&](int r) { return (tile_row + Layout::row_at(r)) % packed_heads; })),
        warp_column(warp_column) {}

  // In the forward pass.
  FJ_DEVICE static ThreadRows of_queries(const Walk& walk, int tile_row) {
    const ItemRow first(walk, tile_row);
    ThreadRows rows(first.position, packed_heads(walk));
    if (Config::kStacksHeads) rows.heads = for_rows([&](int) { return first.head; });
    return rows;
  }

  // Whether all of the warp's lie beyond the item's, or outside the band in this step.
  FJ_DEVICE bool are_hidden_in(const Step& step) const {
    if (Config::kGathersRows || Config::kGathersKeys) return false;
    const int row = step.rows.position;
    const Interval seen =
        step.limits.seen_by_any({row + positions[0], row + positions[Layout::kRows - 1]}) &
        Interval{step.columns.position, step.columns.position + kTileColumns - 1};
    return !any_lane((positions[0] < step.stored_rows) & (kOnlyEndCuts || !seen.empty()));
  }

  FJ_DEVICE Destination in(int batch, int head, int row, int count) const {
    return {batch, for_rows([&](int r) { return row + positions[r]; }),
            for_rows([&](int r) { return head + heads[r]; }), row + count};
  }
  // Of the rows that the step's item holds.
  FJ_DEVICE Destination in(const Step& step) const {
    return in(Config::kDecode || Config::kKeysOuter ? step.out_entry : step.batch_entry,
              Config::kKeysOuter ? step.kv_head : step.head, step.rows.row, step.stored_rows);
  }
};

class ScorePlaces {
 public:
  FJ_DEVICE ScorePlaces(const Walk& walk, const Step& step, const Bindings& bindings,
                        const ThreadRows& rows)
      : table_(walk.mask),
        step_(step),
        flags_(step.flags),
        context_(step.context(bindings)),
        dropout_(step.dropout),
        rows_(rows),
        first_row_(Config::kGathersRows ? position_in(walk, step, rows.positions[0])
                                        : step.rows.position),
        column_(step.columns.position + rows.warp_column + Layout::first_column()) {}

  // These two come before `hide` or `visibility`, each as early as can be. The first may take many
  // registers.
  FJ_DEVICE void find_mask() {
    if (Config::kGathersKeys) return;
    if (Config::kGathersQueries) {
      if (Variant::kHasResidual) bits_.set(evaluate_for_queries().rows);
    } else if (has_bits()) {
      bits_.find(table_, step_, rows_.positions[0], rows_.warp_column);
    } else if (Variant::kHasResidual && (flags_ & Step::kCutByResidual) != 0) {
      bits_.set(evaluate_residual().rows);
    }
  }
  FJ_DEVICE void fetch_mask() {
    if (has_bits()) bits_.fetch(table_);
  }

  FJ_DEVICE u32 flags() const { return flags_; }
  FJ_DEVICE bool is_partial() const {
    return Config::kGathersKeys ? !GatheredKeys::is_whole(step_) : (flags_ & Step::kPartial) != 0;
  }

  FJ_DEVICE const Step& step() const { return step_; }
  FJ_DEVICE Context context(int i) const {
    Context at = context_;
    at.head += Config::kGathersQueries ? gathered_head(Layout::place_of(i))
                                       : rows_.heads.pick(Layout::row_of(i));
    return at;
  }
  FJ_DEVICE int q(int i) const {
    return Config::kKeysOuter ? column(Layout::place_of(i)) : row(Layout::row_of(i));
  }
  FJ_DEVICE int kv(int i) const {
    return Config::kKeysOuter ? row(Layout::row_of(i)) : column(Layout::place_of(i));
  }

  // Those of the warp's first row and column.
  FJ_DEVICE int warp_row() const { return row(0) - lane_index() / Layout::kLanesInRow; }
  FJ_DEVICE int warp_column() const { return column_ - Layout::first_column(); }

  // The weights that dropout keeps. The lanes share the hashing of the columns.
  FJ_DEVICE Visibility survivors(const Dropout& dropout) const {
    if (!Config::kDropout) return {};
    const auto hash = [&](bool is_key, int at) {
      return is_key ? dropout_.of_key(at) : dropout_.of_query(at);
    };
    const PerRow<u32> rows = for_rows([&](int r) { return hash(Config::kKeysOuter, row(r)); });
    u32 columns[kColumnsInLane];
    FJ_UNROLL
    for (int i = 0; i < kColumnsInLane; ++i) {
      const int gathered =
          rows_.warp_column + least(i * kWarpThreads + lane_index(), kWarpColumns - 1);
      columns[i] = hash(!Config::kKeysOuter, Config::kGathersKeys
                                                 ? GatheredKeys::of(step_)[gathered]
                                                 : warp_column() + i * kWarpThreads + lane_index());
    }
    PerRow<Visibility::Bits> dropped{};
    FJ_UNROLL
    for (int place = kScoresInRow - 1; place >= 0; --place) {
      const u32 column = shuffle(columns[Layout::column_at(place) / kWarpThreads], owner_of(place));
      FJ_UNROLL
      for (int r = 0; r < Layout::kRows; ++r) {
        // Halved, so that the difference's sign is the comparison, and one shift appends it.
        const u32 difference = (rows[r] * column >> 1) - (dropout.threshold >> 1);
        dropped[r] = dropped[r] << 1 | difference >> 31;
      }
    }
    return {for_rows([&](int r) { return ~dropped[r]; })};
  }

  // For a partial step. The shortcut takes registers that not every kernel has.
  template <bool MayTakeShortcut = true>
  FJ_DEVICE void hide(float (&values)[kScores], float filler) const {
    if (kOnlyEndCuts && MayTakeShortcut) return replace_beyond_end(values, filler);
    if (!Config::kGathersKeys) return visibility().replace_hidden(values, filler);
    FJ_UNROLL
    for (int i = 0; i < kScores; ++i) {
      values[i] = gathered_key(Layout::place_of(i)) < 0 ? filler : values[i];
    }
  }

  FJ_DEVICE Visibility visibility() const {
    Visibility visible;
    if (Config::kGathersKeys) {
      Visibility::Bits bits = 0;
      FJ_UNROLL
      for (int place = 0; place < kScoresInRow; ++place) {
        bits |= Visibility::Bits{gathered_key(place) >= 0} << place;
      }
      return {for_rows([&](int) { return bits; })};
    }
    if (Config::kGathersQueries) return visibility_for_queries();
    if (kOnlyEndCuts) {
      // As in replace_beyond_end. Hiding the rows that are never stored would move their
      // neighbours' maxima, and so change bits.
      const auto before_end = places_before(step_.columns.position + step_.columns.loaded);
      return {for_rows([&](int) { return before_end; })};
    }
    const Limits limits = step_.limits;
    const bool is_cut_by_residual =
        Variant::kHasResidual && (flags_ & (Step::kCutByBits | Step::kCutByResidual)) != 0;
    FJ_UNROLL
    for (int r = 0; r < Layout::kRows; ++r) {
      const int at = row(r);
      const bool is_live = (limits.rows.min <= at) & (at <= limits.rows.max);
      const int first = greatest(limits.columns.min, at + limits.offsets.min);
      const int last = least(limits.columns.max, at + limits.offsets.max);
      const Visibility::Bits band = places_before(last + 1) & ~places_before(first);
      visible.rows[r] = is_live ? band : 0;
      if (is_cut_by_residual) visible.rows[r] &= bits_.of_row(r);
    }
    return visible;
  }

 private:
  FJ_DEVICE bool has_bits() const {
    return Variant::kHasResidual && !Config::kPacksHeads && (flags_ & Step::kCutByBits) != 0;
  }

  FJ_DEVICE int row(int r) const {
    if (Config::kGathersKeys || Config::kGathersRows) return first_row_;
    // Only rows that are plainly a constant apart share their values of `kv - q`.
    if (!Config::kDecode) return first_row_ + rows_.positions[0] + Layout::row_at(r);
    return first_row_ + rows_.positions.pick(r);
  }
  FJ_DEVICE int column(int place) const {
    if (Config::kGathersKeys) return greatest(gathered_key(place), 0);
    if (Config::kGathersQueries) return gathered_position(step_, place / kPlacesOfQuery);
    return column_ + Layout::column_at(place);
  }
  FJ_DEVICE int gathered_key(int place) const {
    return GatheredKeys::of(
        step_)[rows_.warp_column + Layout::first_column() + Layout::column_at(place)];
  }

  static constexpr int kPlacesOfQuery = kHeadsOfQuery / Layout::kLanesInRow;

  // A missing head stands for the last.
  FJ_DEVICE int gathered_head(int place) const {
    const int head = Layout::first_column() + Layout::column_at(place % kPlacesOfQuery);
    return clamped(step_.columns.loaded - 1, 0, head);
  }

  FJ_DEVICE Visibility visibility_for_queries() const {
    const u32 heads = greatest(step_.columns.loaded - Layout::first_column(), 0);
    const u32 places = (1U << Layout::places_before(heads)) - 1;
    Visibility visible{for_rows([](int) { return Visibility::Bits{}; })};
    FJ_UNROLL
    for (int r = 0; r < Layout::kRows; ++r) {
      const Interval seen = step_.limits.seen_by_any({row(r), row(r)});
      FJ_UNROLL
      for (int query = 0; query < kQueriesInStep; ++query) {
        const bool is_seen =
            (gathered_row(step_, query) >= 0) & seen.contains(gathered_position(step_, query));
        visible.rows[r] |= is_seen ? places << query * kPlacesOfQuery : 0;
      }
      if (Variant::kHasResidual) visible.rows[r] &= bits_.of_row(r);
    }
    return visible;
  }

  // The residual, which is the same for all heads.
  FJ_DEVICE Visibility evaluate_for_queries() const {
    Visibility visible;
    FJ_NO_UNROLL
    for (int query = 0; query < kQueriesInStep; ++query) {
      const int q = gathered_position(step_, query);
      const Variant::ColumnReads reads = Variant::read_column(context_, q);
      FJ_UNROLL
      for (int r = 0; r < Layout::kRows; ++r) {
        const u32 hidden =
            Variant::visible(context_, q, row(r), reads) ? 0 : (1 << kPlacesOfQuery) - 1;
        visible.rows[r] &= ~(hidden << query * kPlacesOfQuery);
      }
    }
    return visible;
  }

  FJ_DEVICE Visibility::Bits places_before(int position) const {
    const u32 columns = clamped(position - column_, 0, kWarpColumns);
    return static_cast<Visibility::Bits>(~(~0ULL << Layout::places_before(columns)));
  }

  // A shortcut for kOnlyEndCuts, which costs by how many keys are hidden.
  FJ_DEVICE void replace_beyond_end(float (&values)[kScores], float filler) const {
    constexpr int kPlacesAtOnce = kScoresInRow % 4 == 0 ? 4 : 2;
    const int in_warp = step_.columns.loaded - rows_.warp_column;
    const int in_lane = in_warp - Layout::first_column();
    FJ_UNROLL
    for (int first = kScoresInRow - kPlacesAtOnce; first >= 0; first -= kPlacesAtOnce) {
      FJ_UNROLL
      for (int n = 0; n < Layout::kRows * kPlacesAtOnce; ++n) {
        const int i = Layout::element_at(n % Layout::kRows, first + n / Layout::kRows);
        values[i] = Layout::column_at(Layout::place_of(i)) < in_lane ? values[i] : filler;
      }
      if (Layout::column_at(first) <= in_warp) break;
    }
  }

  // The lanes with the same columns each find what the mask needs of one place, a round ahead. A
  // real loop: unrolled whole, it would push the accumulators out.
  FJ_DEVICE Visibility evaluate_residual() const {
    constexpr int kLanes = Layout::kLanesInRow;
    constexpr int kRound = kWarpThreads / kLanes;
    constexpr int kAtOnce = Variant::kBulkyMask ? 1 : kRound;
    Visibility visible{};
    Variant::ColumnReads next{};
    FJ_NO_UNROLL
    for (int first = -kRound; first < kScoresInRow; first += kRound) {
      const Variant::ColumnReads own = next;
      if (first + kRound < kScoresInRow) {
        next = Variant::read_column(context_, column(first + kRound + lane_index() / kLanes));
      }
      FJ_NO_UNROLL
      for (int some = 0; some < kRound && first >= 0; some += kAtOnce) {
        PerRow<u32> hidden = {};
        FJ_UNROLL
        for (int i = 0; i < kAtOnce; ++i) {
          const int owner = (some + i) * kLanes + lane_index() % kLanes;
          const auto reads = own.map([&](auto x) { return shuffle(x, owner); });
          const int other = column(some + i) + first * (Layout::column_at(kRound) / kRound);
          FJ_UNROLL
          for (int r = 0; r < Layout::kRows; ++r) {
            const Context at = context(Layout::element_at(r, 0));
            const bool shown = Config::kKeysOuter ? Variant::visible(at, other, row(r), reads)
                                                  : Variant::visible(at, row(r), other, reads);
            hidden[r] |= shown ? 0 : 1U << i;
          }
        }
        FJ_UNROLL
        for (int r = 0; r < Layout::kRows; ++r)
          visible.rows[r] &= ~(Visibility::Bits{hidden[r]} << (first + some));
      }
    }
    return visible;
  }

  const MaskTable& table_;
  const Step& step_;
  const u32 flags_;
  const Context context_;
  const DropoutPattern dropout_;
  const ThreadRows rows_;
  const int first_row_;
  const int column_;
  CellBits<kWarpColumns> bits_;
};

}  // namespace fj
