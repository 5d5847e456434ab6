// How tiles of K or V reach the consumers of the forward pass: TMA lands them, from a
// tensor or from a cache's pages, and if they are fp8 but used as 16-bit, the assistants widen
// them.
#pragma once

#include "common/cache_index.cuh"
#include "hopper/widen.cuh"

namespace fj {

// For a tile in which pages end off the multiples of a box, as behind left padding. A lane takes
// each row. Boxes cover a page's share of the tile from its first row on, and the last steps back
// to end with it. A share that is less than a box comes a row at a time.
template <class TileType, class BoxFrom>
FJ_DEVICE void load_uneven_pages(TileType& tile, const HopperForward& p, const TensorMap& map,
                                 int first_row, BoxFrom box_from, Barrier& full) {
  const CacheIndex& cache = p.walk.cache;
  const TensorMap& row_map = &map == &p.k_map ? p.k_row_map : p.v_row_map;
  int copied = 0;
  FJ_NO_UNROLL
  for (int place = lane_index(); place < TileType::kRows; place += kWarpThreads) {
    const int page_start = place - row_in_entry(cache, first_row + place);
    const int begin = greatest(page_start, 0);
    const int end = least(page_start + cache.page_rows.value(), TileType::kRows);
    const int box_rows = end - begin < p.box_rows ? 1 : p.box_rows;
    if (((place - begin) & (box_rows - 1)) != 0) continue;
    const int first = least(place, end - box_rows);
    tile.load_box(first, box_rows == 1 ? row_map : map, box_from(first, box_rows), full);
    copied += box_rows;
  }
  // Bytes may land before they are expected, as the phase still lacks this arrival.
  copied = warp_sum(copied);
  if (lane_index() == 0) full.arrive_expecting(copied * (sizeof(tile) / TileType::kRows));
}

// The whole warp calls, and a lane takes each box. Nothing is read past the request's length, from
// a page wholly before the band, which may have been freed, or from one that does not exist.
// False if it met such a one.
template <class TileType, class Acquire>
FJ_DEVICE bool load_from_cache(TileType& tile, const HopperForward& p, const TensorMap& map,
                               const Rows& tensor, const Step& step, Acquire acquire) {
  const CacheIndex& cache = p.walk.cache;
  const TileSide keys = step.columns;
  const Interval rows{step.rows.position, step.rows.position + step.stored_rows - 1};
  const int unseen = step.limits.seen_by_any(rows).min - keys.position;
  bool missed = false;
  const auto box_from = [&](int first, int box_rows) {
    const bool wanted = first < TileType::kRows && first + box_rows > unseen;
    const int count = wanted ? clamped(keys.loaded - first, 0, box_rows) : 0;
    const int row = keys.row + first;
    const int entry = count > 0 ? entry_of(cache, step.global_batch, row) : -1;
    missed |= count > 0 && entry < 0;
    return box_at<TileType::kType>(tensor, box_rows, greatest(entry, 0), step.kv_head,
                                   row_in_entry(cache, row), entry < 0 ? 0 : count);
  };
  if (cache.page_table != nullptr &&
      ((keys.row | cache.page_rows.value()) & (p.box_rows - 1)) != 0) {
    load_uneven_pages(tile, p, map, keys.row, box_from, acquire());
    return !any_lane(missed);
  }
  int first = lane_index() * p.box_rows;
  Coordinates box = box_from(first, p.box_rows);  // while the buffer is still in use
  Barrier& full = acquire();
  if (lane_index() == 0) full.arrive_expecting(sizeof(tile));
  sync_warp();
  while (first < TileType::kRows) {
    tile.load_box(first, map, box, full);
    first += kWarpThreads * p.box_rows;
    if (first < TileType::kRows) box = box_from(first, p.box_rows);
  }
  sync_warp();
  return !any_lane(missed);
}

template <FloatType Stored, FloatType Used, int Width, int Stages>
class Feed {
  static constexpr bool kWidens = Stored != Used;
  static constexpr int kWideStages = 2;
  using Landed = Tile<Config::kTileKeys, Width, Stored>;
  using Operand = Tile<Config::kTileKeys, Width, Used>;

 public:
  static constexpr int kRowBytes = Landed::kRowBytes;
  // Tiles and barriers lie apart, since tiles need their alignment; so each call is given `tiles`.
  static constexpr int kBytes =
      Stages * sizeof(Landed) + (kWidens ? kWideStages * sizeof(Operand) : 0);

  FJ_DEVICE void init() {
    constexpr int kConsumerWarps = Config::kConsumers * kGroupWarps;
    landed_.init(1, kWidens ? Config::kWideningWarps : kConsumerWarps);
    if (kWidens) widened_.init(Config::kWideningWarps, kConsumerWarps);
  }

  // For the loading warp, or outside decoding one lane of it. False if a page is missing.
  FJ_DEVICE bool load(char* tiles, u32 n, const HopperForward& p, const TensorMap& map,
                      const Rows& tensor, const Step& step) {
    if constexpr (Config::kDecode) {
      return load_from_cache(landed(tiles, n), p, map, tensor, step,
                             [&]() -> Barrier& { return landed_.acquire(n); });
    } else {
      landed(tiles, n).load(map, tensor, step.batch_entry, step.kv_head, step.columns,
                            landed_.acquire(n));
      return true;
    }
  }

  // For the assistants, who learn whether step n is the block's last.
  FJ_DEVICE bool widen(char* tiles, u32 n, const StepQueue& steps, int warp) {
    if constexpr (kWidens) {
      landed_.wait(n);
      const bool is_end = (steps[n].flags & Step::kEnd) != 0;
      Barrier& full = widened_.acquire(n);
      widen_tile(operand(tiles, n), landed(tiles, n), warp);
      fence_async_proxy();
      widened_.arrive_as_warp(full);
      landed_.release(n);
      return is_end;
    }
    return false;
  }

  // For the consumers.
  FJ_DEVICE auto& ring() {
    if constexpr (kWidens) {
      return widened_;
    } else {
      return landed_;
    }
  }
  FJ_DEVICE static Operand& operand(char* tiles, u32 n) {
    const u32 offset = kWidens ? Stages * sizeof(Landed) + n % kWideStages * sizeof(Operand)
                               : n % Stages * sizeof(Landed);
    return *reinterpret_cast<Operand*>(tiles + offset);
  }

 private:
  FJ_DEVICE static Landed& landed(char* tiles, u32 n) {
    return reinterpret_cast<Landed*>(tiles)[n % Stages];
  }

  Ring<Stages> landed_;
  Ring<kWideStages> widened_;
};

}  // namespace fj
