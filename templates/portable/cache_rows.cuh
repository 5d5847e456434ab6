// Copies a step's rows from a KV cache. Each is looked up by itself, so pages may have any size.
#pragma once

#include "common/walk_checks.cuh"
#include "portable/tile.cuh"

namespace fj {

// A warp copies a run of rows. Each lane finds one, and tells the lanes that copy it.
class CacheRows {
 public:
  // Nothing is read past the request's length, from before the band, where a page may have been
  // freed, or from a page that does not exist.
  FJ_DEVICE CacheRows(const CacheIndex& cache, const Step& step) : head_(step.kv_head) {
    const TileSide keys = step.columns;
    const Interval queries{step.rows.position, step.rows.position + step.stored_rows - 1};
    const Interval wanted{step.limits.seen_by_any(queries).min - keys.position, keys.loaded - 1};
    const int place = own_place();
    entry_ = wanted.contains(place) ? entry_of(cache, step.global_batch, keys.row + place) : -1;
    missed_ = entry_ < 0 && wanted.contains(place);
    row_ = row_in_entry(cache, keys.row + place);
  }

  // For a row that the lane has found by other means.
  FJ_DEVICE CacheRows(int head, int entry, int row)
      : head_(head), entry_(entry), row_(row), missed_(false) {}

  FJ_DEVICE static int own_place() { return warp_index() * kRun + lane_bits() % kRun; }

  template <class TileType>
  FJ_DEVICE void fetch(TileType& tile, const Rows& tensor) const {
    // Memory is quickest if one instruction asks for all of a 256-byte row.
    constexpr int kLanes = TileType::kChunks % 16 == 0 ? 16 : kLineChunks;
    const u64 own = entry_ < 0
                        ? 0
                        : reinterpret_cast<u64>(tensor.data) +
                              offset_of(tensor, entry_, row_, head_) * bytes_of(TileType::kType);
    const u32 lane = opaque(lane_bits());
    const int chunk = lane % kLanes;
    const u32 target = tile.address(warp_index() * kRun + lane / kLanes, chunk);
    FJ_UNROLL
    for (int i = 0; i < kRun; i += kWarpThreads / kLanes) {
      const u64 source = shuffle(own, i + lane / kLanes);
      TileType::template copy_row<kLanes>(
          TileType::moved(target, i, 0),
          reinterpret_cast<const char*>(source + chunk * kChunkBytes), chunk, source != 0);
    }
  }

  // After the copies have started, which then need not wait for the branch.
  FJ_DEVICE void check(const Walk& walk, const Bindings& bindings, const Step& step) const {
    if (missed_) check_page(walk, bindings, step, own_place());
  }

 private:
  static constexpr int kRun = Config::kPacksHeads ? kTileColumns / Config::kWarps : kWarpThreads;

  int head_;
  int entry_;
  int row_;
  bool missed_;
};

}  // namespace fj
