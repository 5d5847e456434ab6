// The scheduler warp: draws work items, finds the tiles of each that are not empty, and queues them
// as steps. It runs ahead of the loads, so its own waits on memory hold nobody up.
#pragma once

#include "common/tile_walk.cuh"
#include "ptx/barrier.cuh"

namespace fj {

// Only the loading warp waits on the queue. The others learn that step n is there when its tiles
// arrive, and are known to be done with it once step n + Config::kStepsInFlight + 2 has been
// loaded.
class StepQueue {
 public:
  FJ_DEVICE void init() {
    steps_[kDepth - 1] = Step{};  // the step before the first, which loads nothing
    for (int i = 0; i < kLead; ++i) {
      ready_[i].init(1);
      loaded_[i].init(Config::kLoaderWarps);
    }
  }

  FJ_DEVICE const Step& operator[](u32 n) const { return steps_[n % kDepth]; }

  // For the scheduler warp.
  FJ_DEVICE Step& acquire(u32 n) {
    loaded_[n % kLead].wait(n / kLead % 2 ^ 1);
    return steps_[n % kDepth];
  }
  FJ_DEVICE void publish(u32 n, u32 more_flags) {
    sync_warp();
    if (lane_index() == 0) {
      steps_[n % kDepth].flags |= more_flags;
      ready_[n % kLead].arrive();
    }
  }

  // For the loading warp.
  FJ_DEVICE const Step& wait(u32 n) {
    ready_[n % kLead].wait(n / kLead % 2);
    return steps_[n % kDepth];
  }
  FJ_DEVICE void mark_loaded(u32 n) { loaded_[n % kLead].arrive(); }

 private:
  static constexpr int kDepth = Config::kQueueDepth;
  static constexpr int kLead =
      kDepth - Config::kStepsInFlight - 2 < 4 ? kDepth - Config::kStepsInFlight - 2 : 4;
  static_assert(kLead >= 2);

  Step steps_[kDepth];
  Barrier ready_[kLead];
  Barrier loaded_[kLead];
};

struct Schedule {
  StepQueue steps;
  Draft draft;
};

class Scheduler : TileWalk {
 public:
  FJ_DEVICE Scheduler(const Walk& walk, const Bindings& bindings, Schedule& schedule)
      : TileWalk(walk, bindings, schedule.draft), schedule_(schedule) {}

  FJ_DEVICE void run() {
    const Tickets<Config::kOrderedDq> tickets(walk_.order);
    if (Config::kOrderedDq) tickets.open();
    clear_draft();
    for (bool is_first = true;; is_first = false) {
      const int ticket = tickets.next(is_first);
      if (ticket >= walk_.order.num_items) break;
      if (begin_item(ticket)) walk_item();
      if (is_first && !Config::kOrderedDq) tickets.open();
    }
    clear_draft();
    push_blank(Step::kEnd);
    schedule_.steps.publish(count_ - 1, Step::kLast);
  }

 private:
  FJ_DEVICE void clear_draft() {
    edit([&] { draft_ = Step{}; });
  }

  FJ_DEVICE void walk_item() {
    item_start_ = count_;
    if (has_columns()) {
      const Interval heads = begin_heads();
      FJ_NO_UNROLL
      for (int head = heads.min; head <= heads.max; ++head) walk_columns(begin_columns(head));
    }
    if (count_ == item_start_) push_blank(0);
    schedule_.steps.publish(count_ - 1, Step::kLast);
  }

  // From the last tile down, coarse to fine: a lane judges 32 tiles together, then one.
  FJ_DEVICE void walk_columns(Interval tiles) {
    for (int top = tiles.max; top >= tiles.min; top -= kWarpThreads * kWarpThreads) {
      for (u32 groups = promising_groups({tiles.min, top}); groups != 0; groups &= groups - 1) {
        walk_group(top - lowest_bit(groups) * kWarpThreads, tiles.min);
      }
    }
  }

  FJ_DEVICE void walk_group(int top, int bottom) {
    const int tile = top - lane_index();
    const u32 flags = tile >= bottom ? classify(tile) : kEmpty;
    for (u32 live = ballot(flags != kEmpty); live != 0; live &= live - 1) {
      const int lane = lowest_bit(live);
      push(top - lane, shuffle(flags, lane));
    }
  }

  // A step is published only when the next is found, for then it is known not to be the last.
  FJ_DEVICE Step& copy_draft() {
    static_assert(sizeof(Step) <= kWarpThreads * sizeof(u32));
    if (count_ != item_start_) schedule_.steps.publish(count_ - 1, 0);
    Step& step = schedule_.steps.acquire(count_++);
    if (lane_index() < sizeof(Step) / sizeof(u32)) {
      reinterpret_cast<u32*>(&step)[lane_index()] = reinterpret_cast<u32*>(&draft_)[lane_index()];
    }
    return step;
  }

  FJ_DEVICE void push(int tile, u32 flags) {
    if (count_ == item_start_) flags |= Step::kFirst;
    Step& step = copy_draft();
    edit([&] { place(step, tile, flags); });
  }

  FJ_DEVICE void push_blank(u32 flags) {
    item_start_ = count_;
    Step& step = copy_draft();
    edit([&] { make_blank(step, flags); });
  }

  Schedule& schedule_;
  u32 count_ = 0;       // steps so far
  u32 item_start_ = 0;  // the current item's first
};

}  // namespace fj
