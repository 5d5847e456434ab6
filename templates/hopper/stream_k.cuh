// Items of equal length leave multiprocessors idle in the last wave. So in the last full one each
// block runs only a first part, which is part of an item's walk, and no two parts are equally long.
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

class StreamKPart {
 public:
  FJ_DEVICE StreamKPart(const WorkOrder& order, const StreamK& stream_k, int work_index)
      : item_(work_index) {
    if (!Config::kRelay) return;
    const int items = order.num_items - stream_k.num_items;
    if (work_index >= items) item_ += stream_k.first_item - items;
    const int rank = item_ - stream_k.first_item + 1;
    if (rank > 0 && rank <= stream_k.num_items) number_ = work_index < items ? rank : -rank;
  }

  FJ_DEVICE int item() const { return item_; }
  // As Step::part has it.
  FJ_DEVICE int number() const { return number_; }

  // Of an item's tiles, which are walked from the last one down.
  FJ_DEVICE static Interval share(const StreamK& stream_k, int number, Interval tiles) {
    if (!Config::kRelay || number == 0) return tiles;
    const u32 rank = number > 0 ? number : -number;
    const u32 parts = stream_k.num_items + 1;
    const int first_part = (u32(tiles.max + 1 - tiles.min) * rank + parts - 1) / parts;
    const int last_of_second = tiles.max - first_part;
    return number > 0 ? Interval{last_of_second + 1, tiles.max}
                      : Interval{tiles.min, last_of_second};
  }

 private:
  int item_;
  int number_ = 0;
};

struct NoState {};

// A consumer warp's sums and state between the parts, in the workspace. The whole warp calls.
template <class State = NoState>
class Handoff {
 public:
  FJ_DEVICE static bool ends(const Step& step) { return Config::kRelay && any_lane(step.part > 0); }
  FJ_DEVICE static bool begins(const Step& step) {
    return Config::kRelay && any_lane(step.part < 0);
  }

  FJ_DEVICE static Handoff& of(const StreamK& stream_k, const Step& step) {
    constexpr int kBytes = handoff_bytes(Config::kSummedColumns);
    static_assert(sizeof(Handoff) <= kBytes);
    constexpr int kWarps = 4 * Config::kConsumers;
    const int item = (step.part > 0 ? step.part : -step.part) - 1;
    const int place = item * kWarps + thread() / kWarpThreads % kWarps;
    return *reinterpret_cast<Handoff*>(stream_k.handoffs + place * kBytes);
  }

  FJ_DEVICE void give(const State& state, const auto&... sums) {
    const u32 lane = thread() % kWarpThreads;
    Floats4* next = &sums_[0][lane];
    (write(next, sums), ...);
    states_[lane] = state;
    sync_warp();
    if (lane == 0) store_release(&mark_, kGiven);
  }

  // The giver needs only its own next step, which it gets without waiting for anybody.
  FJ_DEVICE State take(auto&... sums) {
    const u32 lane = thread() % kWarpThreads;
    while (any_lane(load_acquire(&mark_) != kGiven)) pause();
    const Floats4* next = &sums_[0][lane];
    (read(next, sums), ...);
    const State state = states_[lane];
    sync_warp();
    if (lane == 0) mark_ = 0;
    return state;
  }

 private:
  // The workspace may hold anything, but no call leaves this in it; see TileCounter.
  static constexpr u64 kGiven = 0xff93'7fa5'ffb2'7fa9ULL;

  // Or the addresses would be kept in registers all through the loop.
  FJ_DEVICE static u32 thread() { return opaque(thread_index()); }

  template <int N>
  FJ_DEVICE static void write(Floats4*& next, const float (&sums)[N]) {
    FJ_UNROLL
    for (int i = 0; i < N; i += 4, next += kWarpThreads)
      *next = {sums[i], sums[i + 1], sums[i + 2], sums[i + 3]};
  }
  template <int N>
  FJ_DEVICE static void read(const Floats4*& next, float (&sums)[N]) {
    FJ_UNROLL
    for (int i = 0; i < N; i += 4, next += kWarpThreads) {
      const Floats4 four = *next;
      FJ_UNROLL
      for (int j = 0; j < 4; ++j) sums[i + j] = four.at[j];
    }
  }

  Floats4 sums_[Config::kSummedColumns / 8][kWarpThreads];
  State states_[kWarpThreads];
  u64 mark_;
};

// In the backward pass, an item's sums start from zero or from its first part.
FJ_DEVICE void begin_sums(const HopperBackward& p, const Step& first, auto&... sums) {
  if (Handoff<>::begins(first)) {
    Handoff<>::of(p.stream_k, first).take(sums...);
  } else {
    const auto clear = [](auto& each) {
      FJ_UNROLL
      for (float& x : each) x = 0;
    };
    (clear(sums), ...);
  }
}

// True if another block goes on with them.
FJ_DEVICE bool hand_off_sums(const HopperBackward& p, const Step& last, const auto&... sums) {
  if (Handoff<>::ends(last)) Handoff<>::of(p.stream_k, last).give({}, sums...);
  return Handoff<>::ends(last);
}

}  // namespace fj
