// Items of equal length leave multiprocessors idle in the last wave. So in the last full one each
// block runs only a first part, which is part of an item's keys, and no two parts are equally long.
// That spreads the blocks evenly in time, and the second parts, drawn last and longest first, bring
// them all to the end together.
//
// A second part goes on from the first's very registers, so the results keep their bits.
#pragma once

#include "common/step.cuh"
#include "common/tensor.cuh"
#include "common/tile_counter.cuh"
#include "hopper/parameters.cuh"

namespace fj {

FJ_DEVICE const StreamK* stream_k_of(const HopperForward& p) { return &p.stream_k; }
FJ_DEVICE const StreamK* stream_k_of(const HopperBackward&) { return nullptr; }

class StreamKPart {
 public:
  FJ_DEVICE StreamKPart(const WorkOrder& order, const StreamK* stream_k, int work_index)
      : item_(work_index) {
    if (!Config::kRelay) return;
    const int items = order.num_items - stream_k->num_items;
    if (work_index >= items) item_ += stream_k->first_item - items;
    const int rank = item_ - stream_k->first_item + 1;
    if (rank > 0 && rank <= stream_k->num_items) number_ = work_index < items ? rank : -rank;
  }

  FJ_DEVICE int item() const { return item_; }
  // As Step::part has it.
  FJ_DEVICE int number() const { return number_; }

  // Of an item's tiles, which are walked from the last one down.
  FJ_DEVICE static Interval share(const StreamK* stream_k, int number, Interval tiles) {
    if (!Config::kRelay || number == 0) return tiles;
    const u32 rank = number > 0 ? number : -number;
    const u32 parts = stream_k->num_items + 1;
    const int first_part = (u32(tiles.max + 1 - tiles.min) * rank + parts - 1) / parts;
    const int last_of_second = tiles.max - first_part;
    return number > 0 ? Interval{last_of_second + 1, tiles.max}
                      : Interval{tiles.min, last_of_second};
  }

 private:
  int item_;
  int number_ = 0;
};

// A consumer warp's state between the parts, in the workspace. The whole warp calls.
template <int N, class State>
class Handoff {
 public:
  FJ_DEVICE static Handoff& of(const HopperForward& p, const Step& step) {
    static_assert(sizeof(Handoff) <= handoff_bytes(2 * N));
    constexpr int kWarps = Config::kTileQueries / kOutBoxRows;
    const int item = (step.part > 0 ? step.part : -step.part) - 1;
    const int place = item * kWarps + thread() / kWarpThreads % kWarps;
    return *reinterpret_cast<Handoff*>(p.stream_k.handoffs + place * handoff_bytes(2 * N));
  }

  FJ_DEVICE void give(const float (&out)[N], const State& state) {
    const u32 lane = thread() % kWarpThreads;
    FJ_UNROLL
    for (int i = 0; i < N; i += 4) out_[i / 4][lane] = {out[i], out[i + 1], out[i + 2], out[i + 3]};
    states_[lane] = state;
    sync_warp();
    if (lane == 0) store_release(&mark_, kGiven);
  }

  // The giver needs only its own next step, which it gets without waiting for anybody.
  FJ_DEVICE void take(float (&out)[N], State& state) {
    const u32 lane = thread() % kWarpThreads;
    while (load_acquire(&mark_) != kGiven) pause();
    FJ_UNROLL
    for (int i = 0; i < N; i += 4) {
      const Floats4 four = out_[i / 4][lane];
      FJ_UNROLL
      for (int j = 0; j < 4; ++j) out[i + j] = four.at[j];
    }
    state = states_[lane];
    sync_warp();
    if (lane == 0) mark_ = 0;
  }

 private:
  // The workspace may hold anything, but no call leaves this in it; see TileCounter.
  static constexpr u64 kGiven = 0xff93'7fa5'ffb2'7fa9ULL;

  // Or the addresses would be kept in registers all through the loop.
  FJ_DEVICE static u32 thread() { return opaque(thread_index()); }

  Floats4 out_[N / 4][kWarpThreads];
  State states_[kWarpThreads];
  u64 mark_;
};

}  // namespace fj
