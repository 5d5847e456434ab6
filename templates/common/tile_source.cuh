// Which tiles a work item visits. A source offers an interval of entries for the item's head:
//   begin_entries()   comes first; for a single lane
//   entries()         that interval, which the walk takes from the last one down
//   tile_at(entry)    the tile of columns that an entry stands for
//   classify(entry)   its step's flags, or kEmpty; for a single lane
//   describe          adds to an entry's step what the source knows of it
//   promising_groups  which groups of 32 entries may hold one that is not empty; for the warp
#pragma once

#include "common/block_lists.cuh"
#include "common/division.cuh"
#include "common/gathered_keys.cuh"
#include "common/gathered_queries.cuh"
#include "common/mask_table.cuh"
#include "common/raise.cuh"
#include "common/sorted_lists.cuh"

namespace fj {

// In shared memory, because the walk has few registers.
struct Draft {
  Step step;  // what the steps of the current item and head have in common
  Sequence sequence;
  int heads_left;  // of the current draw
  struct Split {
    DivisionState division;
    KeyShare share;
  };
  struct NoSplit {};
  If<Config::kDecode, Split, NoSplit> split;
  struct List : ListRow {
    int index_limit;
  };
  struct NoList {};
  If<Config::kKeyBlock != 0, List, NoList> list;
  struct Document {
    int plane = -1;
    int work_index = 0;
    bool is_followed = false;  // in that plane; `sequence` is then one document
    bool goes_on = false;      // the next document starts in the same slot
  };
  struct NoDocument {
    static constexpr int work_index = 0;
    static constexpr bool is_followed = false, goes_on = false;
  };
  If<Variant::kFollowsDocuments, Document, NoDocument> document;
};

// Every tile that the mask's band touches.
class BandTiles {
 protected:
  static constexpr u32 kEmpty = ~0U;

  FJ_DEVICE BandTiles(const Walk& walk, const Bindings& bindings, Draft& draft)
      : walk_(walk), bindings_(bindings), item_(draft), draft_(draft.step) {}

  FJ_DEVICE static void begin_entries() {}
  FJ_DEVICE Interval entries() const { return tiles_seen_by(draft_.row_tile); }
  FJ_DEVICE static int tile_at(int entry) { return entry; }
  FJ_DEVICE static void describe(Step&, int) {}

  FJ_DEVICE u32 classify(int tile) const {
    // Rows that are never stored need no mask, unless they are keys and so add to dQ.
    const int height = Config::kKeysOuter ? kTileRows : draft_.stored_rows;
    const int left = column_side().position + column_side().rows_before(kTileColumns, tile);
    const bool is_whole =
        width_of(tile) == kTileColumns &&
        draft_.limits.covers({draft_.rows.position, draft_.rows.position + height - 1},
                             {left, left + kTileColumns - 1});
    const bool follows = Config::kOrderedDq && tiles_seen_by(draft_.row_tile - 1).contains(tile);
    return (is_whole ? 0 : Step::kCutByBand) | (follows ? Step::kFollows : 0);
  }

  // Bit i is for the ith group from the last one down.
  FJ_DEVICE static u32 promising_groups(Interval tiles) {
    return ballot(tiles.max - lane_index() * kWarpThreads >= tiles.min);
  }

  FJ_DEVICE static const Segment& row_side(const Sequence& sequence) {
    return Config::kKeysOuter ? sequence.kv : sequence.q;
  }
  FJ_DEVICE const Segment& row_side() const { return row_side(item_.sequence); }
  FJ_DEVICE const Segment& column_side() const {
    return Config::kKeysOuter ? item_.sequence.q : item_.sequence.kv;
  }
  FJ_DEVICE int tile_rows() const { return Config::kKeysOuter ? kTileRows : tile_queries(walk_); }
  FJ_DEVICE Interval row_positions(int tile) const {
    return row_side().positions(tile_rows(), tile, tile);
  }

  FJ_DEVICE int width_of(int tile) const {
    return column_side().rows_before(kTileColumns, tile + 1) -
           column_side().rows_before(kTileColumns, tile);
  }

  const Walk& walk_;
  const Bindings& bindings_;
  Draft& item_;
  Step& draft_;

 private:
  FJ_DEVICE Interval tiles_seen_by(int row_tile) const {
    const Interval seen = draft_.limits.seen_by_any(row_positions(row_tile));
    if (seen.empty()) return {0, -1};
    return {column_side().tile_of(kTileColumns, seen.min),
            column_side().tile_of(kTileColumns, seen.max)};
  }
};

// Those of the band in which the rest of the mask may leave something visible. Its table says so
// exactly; without one, bounds decide.
class ClassifiedTiles : protected BandTiles {
 protected:
  FJ_DEVICE ClassifiedTiles(const Walk& walk, const Bindings& bindings, Draft& draft)
      : BandTiles(walk, bindings, draft) {}

  FJ_DEVICE u32 classify(int tile) const {
    if (is_ignored()) return BandTiles::classify(tile);
    const u32 flags = has_table() ? look_up(tile) : judge({tile, tile});
    return flags == kEmpty ? kEmpty : (Variant::kOnlySkips ? 0 : flags) | BandTiles::classify(tile);
  }

  FJ_DEVICE void describe(Step& step, int) const {
    if (Variant::kOnlySkips || item_.document.is_followed || !has_table()) return;
    const int column = step.columns.position;
    step.cell = cell(row_cells().min, column_cells({column, column}).min);
    step.skipped_sixteens = u32(column - column_side().position) % kCellSize / 16;
  }

  FJ_DEVICE u32 promising_groups(Interval tiles) const {
    const int last = tiles.max - lane_index() * kWarpThreads;
    bool promising = last >= tiles.min;
    if (promising && !is_ignored() && tiles.max - tiles.min >= 2 * kWarpThreads) {
      const Interval group{greatest(last - kWarpThreads + 1, tiles.min), last};
      promising = has_table() ? has_cells(group) : judge(group) != kEmpty;
    }
    return ballot(promising);
  }

 private:
  FJ_DEVICE bool is_ignored() const {
    return item_.document.is_followed || (Variant::kOnlySkips && walk_.mask.is_ignored);
  }
  FJ_DEVICE bool has_table() const { return !Config::kDecode && walk_.mask.cells != nullptr; }
  FJ_DEVICE MaskPlane plane() const {
    return MaskPlane::of(walk_.mask, draft_.batch_entry, draft_.head);
  }
  FJ_DEVICE int cell(int row, int column) const {
    return Config::kKeysOuter ? plane().cell(column, row) : plane().cell(row, column);
  }
  FJ_DEVICE Interval row_cells() const {
    return cells_of(item_.sequence, row_side(), row_positions(draft_.row_tile));
  }
  FJ_DEVICE Interval column_cells(Interval positions) const {
    return cells_of(item_.sequence, column_side(), positions);
  }
  FJ_DEVICE Interval column_positions(Interval tiles) const {
    return column_side().positions(kTileColumns, tiles.min, tiles.max);
  }

  FJ_DEVICE u32 look_up(int tile) const {
    const Interval rows = row_cells();
    const Interval columns = column_cells(column_positions({tile, tile}));
    u32 lowest = kUnstoredCell;
    u32 highest = kEmptyCell;
    FJ_UNROLL
    for (int i = 0; i < cells_spanned(kTileRows) * cells_spanned(kTileColumns); ++i) {
      const u32 entry =
          walk_.mask.cells[cell(least(rows.min + i / cells_spanned(kTileColumns), rows.max),
                                least(columns.min + i % cells_spanned(kTileColumns), columns.max))];
      lowest = entry < lowest ? entry : lowest;
      highest = entry > highest ? entry : highest;
    }
    if (highest == kEmptyCell) return kEmpty;
    if (highest == kUnstoredCell) return Step::kCutByResidual;
    return lowest == kFullCell && highest == kFullCell ? 0 : Step::kCutByBits;
  }

  FJ_DEVICE bool has_cells(Interval tiles) const {
    const Interval rows = row_cells();
    const Interval columns = column_cells(column_positions(tiles));
    constexpr int kGroups = (kTileColumns + kCellSize - 1) / kCellSize + 2;
    u32 found = 0;
    FJ_NO_UNROLL
    for (int row = rows.min; row <= rows.max; ++row) {
      const unsigned char* groups = plane().groups(Config::kKeysOuter, row);
      FJ_UNROLL
      for (int i = 0; i < kGroups; ++i) {
        found |=
            groups[least(u32(columns.min) / kCellsInGroup + i, u32(columns.max) / kCellsInGroup)];
      }
    }
    return found != 0;
  }

  FJ_DEVICE u32 judge(Interval tiles) const {
    const Interval rows = row_positions(draft_.row_tile);
    const Interval columns = column_positions(tiles);
    const Verdict verdict =
        judge_box(walk_, draft_.context(bindings_), item_.sequence, draft_.head,
                  Config::kKeysOuter ? columns : rows, Config::kKeysOuter ? rows : columns);
    return !verdict.maybe_visible ? kEmpty : verdict.all_visible ? 0 : Step::kCutByResidual;
  }
};

// Those of `Tiles` that lie in the blocks of the item's list, once for each time that it names
// them.
template <class Tiles>
class ListedTiles : protected Tiles {
 protected:
  FJ_DEVICE ListedTiles(const Walk& walk, const Bindings& bindings, Draft& draft)
      : Tiles(walk, bindings, draft) {}

  FJ_DEVICE void begin_entries() {
    const Problem& problem = this->walk_.problem;
    const Sequence& sequence = this->item_.sequence;
    const int group = group_of(problem, this->draft_.head);
    if constexpr (Config::kKeysOuter) {
      const InverseLists& inverse = this->walk_.inverse;
      const i64 plane =
          (problem.lists.entries > 1 ? sequence.index : 0) * problem.lists.groups + group;
      const int first = Config::kPacked ? sequence.kv.row / kRowBlock + sequence.index + 1 : 0;
      const Interval span =
          inverse.spans[plane * inverse.kv_slots + first + this->draft_.rows.position / kRowBlock];
      list().cut = inverse.rows + plane * inverse.group_size + span.min;
      list().size = span.size();
    } else {
      const Interval queries{sequence.q.row, sequence.q.row + sequence.q.rows - 1};
      list() = {list_row(problem, sequence.index, group, own_block(),
                         [&](const Fault& fault) { raise_fault(this->walk_.faults, fault); }),
                index_limit(problem, own_block(), queries, sequence.kv.rows)};
    }
  }

  FJ_DEVICE Interval entries() const { return {0, list().size * kTilesInBlock - 1}; }
  FJ_DEVICE int tile_at(int entry) const { return tile_of(block_at(entry), entry); }

  FJ_DEVICE u32 classify(int entry) const {
    const ListedBlock block = block_at(entry);
    if (!Config::kKeysOuter && block.number >= list().index_limit) {
      raise_fault(this->walk_.faults, index_fault(this->item_.sequence.index, own_block(),
                                                  block.number, list().index_limit));
      return Tiles::kEmpty;
    }
    if (block.number < 0) return Tiles::kEmpty;
    const int tile = tile_of(block, entry);
    if (!Tiles::entries().contains(tile)) return Tiles::kEmpty;
    return block.is_full ? this->BandTiles::classify(tile) : Tiles::classify(tile);
  }

  FJ_DEVICE static u32 promising_groups(Interval entries) {
    return BandTiles::promising_groups(entries);
  }

  FJ_DEVICE auto& list() const { return this->item_.list; }

 private:
  static constexpr int kRowBlock = Config::kKeysOuter ? Config::kKeyBlock : Config::kQueryBlock;
  static constexpr int kTilesInBlock =
      (Config::kKeysOuter ? Config::kQueryBlock : Config::kKeyBlock) / kTileColumns;

  FJ_DEVICE int own_block() const { return this->draft_.rows.row / kRowBlock; }

  FJ_DEVICE ListedBlock block_at(int entry) const {
    const int place = u32(entry) / kTilesInBlock;
    if (!Config::kKeysOuter) return list()[place];
    const int row = list().cut[place];
    return {row >> 1, (row & 1) != 0};
  }
  // Blocks of queries count from the first row in memory, and blocks of keys from the sequence's.
  FJ_DEVICE int tile_of(ListedBlock block, int entry) const {
    const int before = Config::kKeysOuter ? this->item_.sequence.q.row / kTileColumns : 0;
    return block.number * kTilesInBlock + u32(entry) % kTilesInBlock - before;
  }
};

// For a list that one query has to itself: its blocks laid end to end, and cut into tiles. A step's
// columns count along that line, and common/gathered_keys.cuh finds the key of each.
template <class Tiles>
class GatheredTiles : protected Tiles {
 protected:
  FJ_DEVICE GatheredTiles(const Walk& walk, const Bindings& bindings, Draft& draft)
      : Tiles(walk, bindings, draft) {}

  FJ_DEVICE void begin_entries() {
    const Walk& walk = this->walk_;
    const Sequence& sequence = this->item_.sequence;
    const int group = group_of(walk.problem, this->draft_.head);
    this->draft_.cell = group;
    list() = {list_row(walk.problem, sequence.index, group, this->draft_.rows.row,
                       [&](const Fault& fault) { raise_list_fault(walk, fault); }),
              blocks_in(sequence.kv.rows)};
  }

  FJ_DEVICE Interval entries() const {
    return {0, (columns() + kTileColumns - 1) / kTileColumns - 1};
  }

  // A tile is left out if it has only padding, and blocks outside the band.
  FJ_DEVICE u32 classify(int tile) const {
    const int query = this->draft_.rows.position;
    const Interval seen = this->draft_.limits.seen_by_any({query, query});
    const int end = least(blocks_in((tile + 1) * kTileColumns), list().size);
    FJ_NO_UNROLL
    for (int place = tile * kTileColumns / Config::kKeyBlock; place < end; ++place) {
      const int block = list().cut[place];
      if (block < 0) continue;
      if (block >= list().index_limit) return Step::kCutByBand;  // its loader raises the fault
      const int first = block * Config::kKeyBlock;
      if (!(seen & Interval{first, first + Config::kKeyBlock - 1}).empty()) return Step::kCutByBand;
    }
    return Tiles::kEmpty;
  }

  FJ_DEVICE void describe(Step& step, int) const {
    step.columns.row = this->item_.sequence.kv.row;
    step.columns.loaded = least(columns() - step.columns.position, kTileColumns);
  }

 private:
  FJ_DEVICE auto& list() const { return this->item_.list; }
  FJ_DEVICE int columns() const { return list().size * Config::kKeyBlock; }
};

// The other way round: the queries that list the item's block of keys, a few to a tile.
template <class Tiles>
class GatheredQueryTiles : protected ListedTiles<Tiles> {
 protected:
  FJ_DEVICE GatheredQueryTiles(const Walk& walk, const Bindings& bindings, Draft& draft)
      : ListedTiles<Tiles>(walk, bindings, draft) {}

  FJ_DEVICE Interval entries() const {
    return {0, (this->list().size + kQueriesInStep - 1) / kQueriesInStep - 1};
  }
  FJ_DEVICE static int tile_at(int entry) { return entry; }

  FJ_DEVICE u32 classify(int tile) const {
    bool is_empty = true;
    bool is_whole = !Variant::kHasResidual && this->walk_.inverse.heads == kHeadsOfQuery;
    FJ_NO_UNROLL
    for (int query = 0; query < kQueriesInStep; ++query) {
      const int row = row_at(tile * kQueriesInStep + query);
      is_empty &= row < 0;
      is_whole &=
          row >= 0 && this->draft_.limits.covers(keys(), {position_of(row), position_of(row)});
    }
    return is_empty ? Tiles::kEmpty : is_whole ? 0 : Step::kCutByBand;
  }

  FJ_DEVICE void describe(Step& step, int entry) const {
    const Segment& queries = this->item_.sequence.q;
    const int first = entry * kQueriesInStep;
    step.columns = {queries.row, queries.position, this->walk_.inverse.heads};
    FJ_NO_UNROLL
    for (int query = 0; query < kQueriesInStep; ++query)
      set_gathered_row(step, query, row_at(first + query));
  }

 private:
  FJ_DEVICE Interval keys() const {
    return {this->draft_.rows.position, this->draft_.rows.position + kTileRows - 1};
  }
  FJ_DEVICE int position_of(int row) const {
    return row - this->item_.sequence.q.row + this->item_.sequence.q.position;
  }
  // -1 if the band hides all of the block from it.
  FJ_DEVICE int row_at(int place) const {
    if (place >= this->list().size) return -1;
    const int row = this->list().cut[place] >> 1;
    return this->draft_.limits.seen_by_any(keys()).contains(position_of(row)) ? row : -1;
  }
};

// The same for the forward pass, whose rows those queries are. Each step is complete in itself. The
// draft has all of the item's entries, and its block of keys in `column_slot`.
class GatheredRowTiles : protected BandTiles {
 protected:
  using BandTiles::BandTiles;

  FJ_DEVICE Interval entries() const { return {0, (draft_.stored_rows - 1) / kQueries}; }
  FJ_DEVICE int tile_at(int) const { return draft_.column_slot; }

  FJ_DEVICE u32 classify(int tile) const {
    const int left = draft_.column_slot * kTileColumns;
    bool is_whole = true;
    FJ_UNROLL
    for (int query = tile * kQueries; query < (tile + 1) * kQueries; ++query) {
      const int q = position_in(walk_, draft_, least(query, draft_.stored_rows - 1));
      is_whole &= draft_.limits.covers({q, q}, {left, left + kTileColumns - 1});
    }
    return Step::kFirst | Step::kLast | (is_whole ? 0 : Step::kCutByBand) |
           (Variant::kHasResidual ? Step::kCutByResidual : 0);
  }

  FJ_DEVICE static void describe(Step& step, int tile) {
    step.row_tile += tile * kQueries;
    step.stored_rows = least(step.stored_rows - tile * kQueries, kQueries);
  }

 private:
  static constexpr int kQueries = greatest(kTileRows / kHeadsOfQuery, 1);
};

using SingleQueryTiles = If<Config::kKeysOuter, GatheredQueryTiles<BandTiles>,
                            If<Config::kGathersRows, GatheredRowTiles, GatheredTiles<BandTiles>>>;
using MaskedTiles = If<Variant::kHasResidual || Variant::kOnlySkips, ClassifiedTiles, BandTiles>;
using TileSource = If<Config::kQueryBlock == 1, SingleQueryTiles,
                      If<Config::kKeyBlock != 0, ListedTiles<MaskedTiles>, MaskedTiles>>;

}  // namespace fj
