// How tiles of K or V reach the consumers of the forward pass: TMA lands them, from a
// tensor or from a cache's pages, and if they are fp8 but used as 16-bit, the assistants widen
// them.
#pragma once

#include "common/cache_index.cuh"
#include "hopper/gather.cuh"
#include "hopper/page_boxes.cuh"
#include "hopper/widen.cuh"

namespace fj {

// The whole warp calls, and a lane takes each box. Nothing is read past the request's length, from
// a page wholly before the band, which may have been freed, or from one that does not exist.
// False if it met such a one.
template <class TileType, class Boxes, class Acquire>
FJ_DEVICE bool load_boxes(TileType& tile, const Boxes& boxes, const HopperForward& p,
                          const TensorMap& map, const Rows& tensor, const Step& step,
                          Acquire acquire) {
  const CacheIndex& cache = p.walk.cache;
  const TensorMap& row_map = &map == &p.k_map ? p.k_row_map : p.v_row_map;
  const TileSide keys = step.columns;
  const Interval rows{step.rows.position, step.rows.position + step.stored_rows - 1};
  const int unseen = step.limits.seen_by_any(rows).min - keys.position;
  bool missed = false;
  const auto find = [&](PageBox box) {
    const bool wanted = box.first < TileType::kRows && box.first + box.rows > unseen;
    const int count = wanted ? clamped(keys.loaded - box.first, 0, box.rows) : 0;
    const int row = keys.row + box.first;
    const int entry = count > 0 ? entry_of(cache, step.global_batch, row) : -1;
    missed |= count > 0 && entry < 0;
    return box_at<TileType::kType>(tensor, box.rows, greatest(entry, 0), step.kv_head,
                                   row_in_entry(cache, row), entry < 0 ? 0 : count);
  };
  int number = lane_index();
  PageBox box = boxes[number];
  Coordinates source = find(box);  // while the buffer is still in use
  const int bytes = boxes.copied_rows() * (sizeof(tile) / TileType::kRows);
  Barrier& full = acquire();
  if (lane_index() == 0) full.arrive_expecting(bytes);
  sync_warp();
  while (box.first < TileType::kRows) {
    tile.load_box(box.first, box.is_one_row ? row_map : map, source, full);
    box = boxes[number += kWarpThreads];
    if (box.first < TileType::kRows) source = find(box);
  }
  sync_warp();
  return !any_lane(missed);
}

template <class TileType, class Acquire>
FJ_DEVICE bool load_from_cache(TileType& tile, const HopperForward& p, const TensorMap& map,
                               const Rows& tensor, const Step& step, Acquire acquire) {
  using Uneven = UnevenBoxes<TileType::kRows>;
  if (Uneven::are_needed(p, step.columns.row))
    return load_boxes(tile, Uneven(p, step.columns.row), p, map, tensor, step, acquire);
  return load_boxes(tile, EvenBoxes<TileType::kRows>{p.box_rows}, p, map, tensor, step, acquire);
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

  // In place of that. Calls `describe` once the buffer is free.
  FJ_DEVICE void gather(char* tiles, u32 n, const Gather& keys, const Rows& tensor, auto describe) {
    Barrier& full = landed_.acquire(n);
    keys.copy(landed(tiles, n), tensor);
    describe();
    Gather::signal(full);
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
