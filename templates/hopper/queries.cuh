// The ways in which a work item's queries reach the consumers of the forward pass.
#pragma once

#include "hopper/gather.cuh"
#include "hopper/widen.cuh"

namespace fj {

using QueryTile = Tile<kGroupRows, Config::kHeadDim>;
// Consumers that split the output's columns share their rows.
constexpr int kRowGroups = Config::kTileQueries / kGroupRows;
constexpr int kColumnGroups = Config::kConsumers / kRowGroups;
using QueryTiles = QueryTile[kRowGroups][Config::kItemStages];

// Rows of one head, which TMA brings.
class CopiedQueries {
 public:
  FJ_DEVICE void init() {
    for (auto& ring : rings_) ring.init(1, kGroupWarps);
  }

  // For the scheduler warp. Nobody has read them before, so they would come later than the keys.
  FJ_DEVICE static void prefetch(const HopperForward& p, const Step& item) {
    prefetch_groups(item, [&](TileSide rows) {
      QueryTile::prefetch(p.q_map, p.q, item.batch_entry, item.head, rows);
    });
  }

  // For the loading thread.
  FJ_DEVICE void load(QueryTiles& tiles, const HopperForward& p, const Step& step, u32 item) {
    FJ_NO_UNROLL
    for (int group = 0; group < kRowGroups; ++group) {
      tiles[group][item % Config::kItemStages].load(p.q_map, p.q, step.batch_entry, step.head,
                                                    group_rows(step, group),
                                                    rings_[group].acquire(item));
    }
  }

  // For a consumer.
  FJ_DEVICE void begin(QueryTiles&, const HopperForward&, const Step&, int group, u32 item) {
    if (group < kRowGroups) rings_[group].wait(item);
  }
  FJ_DEVICE void release_if(bool condition, int group, u32 item) {
    rings_[group].release_if(condition, item);
  }

 protected:
  Ring<Config::kItemStages> rings_[kRowGroups];
};

// Runs of rows from several heads. A box has a consumer's, with the heads along its last axis.
class StackedQueries : public CopiedQueries {
 public:
  FJ_DEVICE static void prefetch(const HopperForward& p, const Step& item) {
    if (!elect_one()) return;
    FJ_NO_UNROLL
    for (int group = 0; group < kRowGroups; ++group) {
      QueryTile::prefetch_box(p.q_map, box_of(p, item, group, item.stored_rows));
    }
  }

  FJ_DEVICE void load(QueryTiles& tiles, const HopperForward& p, const Step& step, u32 item) {
    FJ_NO_UNROLL
    for (int group = 0; group < kRowGroups; ++group) {
      Barrier& full = rings_[group].acquire(item);
      full.arrive_expecting(sizeof(QueryTile));
      tiles[group][item % Config::kItemStages].load_box(
          0, p.q_map, box_of(p, step, group, step.rows.loaded), full);
    }
  }

 private:
  FJ_DEVICE static Coordinates box_of(const HopperForward& p, const Step& item, int group,
                                      int positions) {
    const ItemRow first(p.walk, group * kGroupRows);
    const int rows = least(tile_queries(p.walk), kGroupRows);
    return box_at<QueryTile::kType>(p.q, rows, item.batch_entry, item.head + first.head,
                                    item.rows.row + first.position,
                                    clamped(positions - first.position, 0, rows));
  }
};

// With gathered keys: heads of one query, which TMA brings too.
class QueryHeads : public CopiedQueries {
 public:
  FJ_DEVICE static void prefetch(const HopperForward& p, const Step& item) {
    prefetch_heads<QueryTile>(p.q_map, p.q, p.walk, item);
  }
  FJ_DEVICE void load(QueryTiles& tiles, const HopperForward& p, const Step& step, u32 item) {
    load_heads(tiles[0][item % Config::kItemStages], p.q_map, p.q, p.walk, step,
               rings_[0].acquire(item));
  }
};

// Heads of the queries that list a block of keys: a box for each warp.
class ListingQueries : public CopiedQueries {
 public:
  FJ_DEVICE static void prefetch(const HopperForward& p, const Step& item) {
    static_assert(kEntriesInItem == kWarpThreads);
    if (lane_index() < item.stored_rows) {
      QueryTile::prefetch_box(p.q_map, box_of(p, item, entry_in(p.walk, item, lane_index())));
    }
    sync_warp();
  }

  FJ_DEVICE void load(QueryTiles& tiles, const HopperForward& p, const Step& step, u32 item) {
    FJ_NO_UNROLL
    for (int group = 0; group < kRowGroups; ++group) {
      ListEntry entries[kGroupWarps];
      FJ_UNROLL
      for (int i = 0; i < kGroupWarps; ++i)
        entries[i] = entry_in(p.walk, step, group * kGroupWarps + i);
      Barrier& full = rings_[group].acquire(item);
      full.arrive_expecting(sizeof(QueryTile));
      FJ_UNROLL
      for (int i = 0; i < kGroupWarps; ++i) {
        tiles[group][item % Config::kItemStages].load_box(i * kHeadsOfQuery, p.q_map,
                                                          box_of(p, step, entries[i]), full);
      }
    }
  }

 private:
  // `p.q` has been through heads_as_rows().
  FJ_DEVICE static Coordinates box_of(const HopperForward& p, const Step& step, ListEntry entry) {
    return box_at<QueryTile::kType>(p.q, kHeadsOfQuery, step.batch_entry, entry.row, step.head,
                                    entry.number < 0 ? 0 : p.walk.order.heads_per_item);
  }
};

using ForwardQueries = If<Config::kGathersRows, ListingQueries,
                          If<Config::kStacksHeads, StackedQueries, CopiedQueries>>;

// In decoding: a row for each head of each query, in any ratio. The consumers fetch them.
class GatheredQueries {
 public:
  FJ_DEVICE void init() {}
  FJ_DEVICE static void prefetch(const HopperForward& p, const Step& item) {
    constexpr int kLineBytes = 128;
    constexpr int kRowBytes = Config::kHeadDim * bytes_of(Config::kQueryType);
    const u32 heads = p.walk.order.heads_per_item;
    FJ_NO_UNROLL
    for (u32 row = lane_index(); row < item.stored_rows * heads; row += kWarpThreads) {
      const i64 first =
          offset_of(p.q, item.batch_entry, item.rows.row + row / heads, item.head + row % heads);
      const char* bytes = static_cast<char*>(p.q.data) + first * bytes_of(Config::kQueryType);
      FJ_UNROLL
      for (int line = 0; line < kRowBytes; line += kLineBytes) prefetch_line(bytes + line);
    }
  }
  FJ_DEVICE void load(QueryTiles&, const HopperForward&, const Step&, u32) {}
  FJ_DEVICE void release_if(bool, int, u32) {}

  FJ_DEVICE void begin(QueryTiles& tiles, const HopperForward& p, const Step& step, int group,
                       u32 item) {
    // The blank step at the end may keep the last item's.
    if ((step.flags & Step::kEnd) != 0 && item > 0) return;
    constexpr int kThreads = kColumnGroups * kGroupThreads;
    constexpr int kLanesInRow = kThreads / kGroupRows;
    constexpr int kChunks = round_up(Config::kHeadDim, kProductDepth) / 8;
    const int row_group = group / kColumnGroups;
    const u32 thread = group % kColumnGroups * kGroupThreads + thread_index() % kGroupThreads;
    const u32 row = thread / kLanesInRow;
    const ThreadRows place(row_group * kGroupRows + row, p.walk.order.heads_per_item);
    const Destination from = place.in(step.batch_entry, step.head, step.rows.row, step.rows.loaded);
    const int barrier = 1 + Config::kConsumers + row_group;

    named_sync(barrier, kThreads);  // the last item's products have read the tile
    FJ_NO_UNROLL
    for (int first = thread % kLanesInRow; first < kChunks; first += kBatch * kLanesInRow) {
      Words4 chunks[kBatch] = {};
      FJ_UNROLL
      for (int i = 0; i < kBatch; ++i) {
        const int column = (first + i * kLanesInRow) * 8;
        if (from.exists(0) && column < Config::kHeadDim) chunks[i] = read(p.q, from, column);
      }
      FJ_UNROLL
      for (int i = 0; i < kBatch; ++i) {
        const int chunk = first + i * kLanesInRow;
        if (chunk < kChunks)
          store_shared(tiles[row_group][0].chunk_address(row, chunk), chunks[i].at);
      }
    }
    fence_async_proxy();
    named_sync(barrier, kThreads);
  }

 private:
  // Only the wide loop has registers to spare between its items.
  static constexpr int kBatch = kColumnGroups > 1 ? 18 : 4;

  // Eight elements.
  FJ_DEVICE static Words4 read(const Rows& q, const Destination& from, int column) {
    if constexpr (bytes_of(Config::kQueryType) == 1) {
      const u64 bytes = *reinterpret_cast<const u64*>(from.in<char>(q, 0) + column);
      return widen<Config::kQueryType, Config::kScoreType>(static_cast<u32>(bytes),
                                                           static_cast<u32>(bytes >> 32));
    } else {
      return *reinterpret_cast<const Words4*>(from.in<short>(q, 0) + column);
    }
  }
};

}  // namespace fj
