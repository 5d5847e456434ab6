// The scheduler warp: draws work items, finds the tiles of each that are not empty, and queues them
// as steps. It runs ahead of the loads, so its own waits on memory hold nobody up.
#pragma once

#include "common/staged_tile.cuh"
#include "common/tile_walk.cuh"
#include "common/walk_checks.cuh"
#include "hopper/stream_k.cuh"
#include "ptx/barrier.cuh"

namespace fj {

// Only the loading warp waits on the queue. The others learn that step n is there when its tiles
// arrive, and are known to be done with it once step n + Config::kStepsInFlight + 2 has been
// loaded.
class StepQueue {
 public:
  static constexpr int kDepth = Config::kQueueDepth;
  static constexpr int kLead =
      kDepth - Config::kStepsInFlight - 2 < 4 ? kDepth - Config::kStepsInFlight - 2 : 4;
  static_assert(kLead >= 2);

  FJ_DEVICE void init() {
    steps_[kDepth - 1] = Step{};  // the step before the first, which loads nothing
    for (int i = 0; i < kLead; ++i) {
      ready_[i].init(1);
      loaded_[i].init(Config::kLoaderWarps);
    }
    if (Config::kDecode) first_ready_.init(1);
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
      if (Config::kDecode && n == 0) first_ready_.arrive();
    }
  }

  // For the loading warp.
  FJ_DEVICE Step& wait(u32 n) {
    ready_[n % kLead].wait(n / kLead % 2);
    return steps_[n % kDepth];
  }
  FJ_DEVICE void add_flags(u32 n, u32 flags) { steps_[n % kDepth].flags |= flags; }
  FJ_DEVICE void mark_loaded(u32 n) { loaded_[n % kLead].arrive(); }

  // For decoding's consumers, which have something to do before the first tiles arrive.
  FJ_DEVICE void wait_for_first() { first_ready_.wait(0); }

 private:
  Step steps_[kDepth];
  Barrier ready_[kLead];
  Barrier loaded_[kLead];
  Barrier first_ready_;
};

struct Schedule {
  StepQueue steps;
  Draft draft;
};

class Scheduler : TileWalk {
 public:
  FJ_DEVICE Scheduler(const auto& p, const Bindings& bindings, Schedule& schedule)
      : TileWalk(p.walk, bindings, schedule.draft), stream_k_(p.stream_k), schedule_(schedule) {}

  // Calls on_draw(work index, item) ahead of an item's steps. `item` is a step that has its rows,
  // or null for an unused slot.
  template <class OnDraw>
  FJ_DEVICE void run(OnDraw on_draw) {
    // Ordered items of sequences that overlap could wait for their turns for ever.
    if (!(Config::kOrderedDq && Config::kPacked && has_wrong_boundary(walk_.problem))) {
      walk_items(on_draw);
    }
    clear_draft();
    push_blank(Step::kEnd);
    schedule_.steps.publish(count_ - 1, Step::kLast);
  }

 private:
  template <class OnDraw>
  FJ_DEVICE void walk_items(OnDraw on_draw) {
    begin_walk();
    const TileCounter<Config::kOrderedDq> counter(walk_.order, num_work_indices());
    if (Config::kOrderedDq) counter.open();
    clear_draft();
    for (bool is_first = true;; is_first = false) {
      const int work_index = work_index_goes_on() ? 0 : counter.next(is_first);
      if (work_index >= num_work_indices()) break;
      const StreamKPart part(walk_.order, stream_k_, work_index);
      const bool is_used = begin_item(part.item());
      if (Config::kRelay) edit([&] { draft_.part = part.number(); });
      // Decoding's consumers read their first queries at once.
      if (!Config::kDecode || !is_first) on_draw(work_index, is_used ? &draft_ : nullptr);
      if (is_used) walk_item();
      if (is_first && !Config::kOrderedDq) counter.open();
    }
  }

  FJ_DEVICE void clear_draft() {
    edit([&] { draft_ = Step{}; });
  }

  // An item's heads may take each tile in turn. Where additions to dQ are ordered, it then follows
  // the previous item closely, and does not wait for it to finish a longer walk with each head.
  FJ_DEVICE int interleaved_heads() const {
    return Config::kInterleavesHeads ? walk_.order.heads_per_item : 1;
  }

  FJ_DEVICE void walk_item() {
    item_start_ = count_;
    if (has_columns()) {
      const Interval heads = begin_heads();
      const int heads_at_once = Config::kGathersQueries ? walk_.inverse.heads : interleaved_heads();
      FJ_NO_UNROLL
      for (int head = heads.min; head <= heads.max; head += heads_at_once) {
        walk_columns(StreamKPart::share(stream_k_, draft_.part, begin_columns(head)));
      }
    }
    if (count_ == item_start_) push_blank(0);
    schedule_.steps.publish(count_ - 1, Step::kLast);
  }

  // From the last entry down, coarse to fine: a lane judges 32 entries together, then one.
  FJ_DEVICE void walk_columns(Interval entries) {
    for (int top = entries.max; top >= entries.min; top -= kWarpThreads * kWarpThreads) {
      for (u32 groups = promising_groups({entries.min, top}); groups != 0; groups &= groups - 1) {
        walk_group(top - lowest_bit(groups) * kWarpThreads, entries.min);
      }
    }
  }

  FJ_DEVICE void walk_group(int top, int bottom) {
    const int entry = top - lane_index();
    const u32 flags = entry >= bottom ? classify(entry) : kEmpty;
    for (u32 live = ballot(flags != kEmpty); live != 0; live &= live - 1) {
      const int lane = lowest_bit(live);
      const u32 own_flags = shuffle(flags, lane);
      FJ_NO_UNROLL
      for (int head = 0; head < interleaved_heads(); ++head) push(top - lane, own_flags, head);
    }
  }

  // A step is published only when the next is found, for then it is known not to be the last.
  FJ_DEVICE Step& copy_draft() {
    static_assert(sizeof(Step) <= kWarpThreads * sizeof(u32));
    if (count_ != item_start_) {
      const bool ends_head =
          Config::kSumsInputs &&
          (Config::kInterleavesHeads || schedule_.steps[count_ - 1].head != draft_.head);
      schedule_.steps.publish(count_ - 1, ends_head ? Step::kEndsHead : 0);
    }
    Step& step = schedule_.steps.acquire(count_++);
    // Any sooner, and the tiles on their way would crowd each other out of L2.
    if (count_ > StepQueue::kLead) {
      BiasTile::prefetch(schedule_.steps[count_ - StepQueue::kLead], bindings_);
    }
    if (lane_index() < sizeof(Step) / sizeof(u32)) {
      reinterpret_cast<u32*>(&step)[lane_index()] = reinterpret_cast<u32*>(&draft_)[lane_index()];
    }
    return step;
  }

  FJ_DEVICE void push(int entry, u32 flags, int heads_on) {
    if (count_ == item_start_) flags |= Step::kFirst;
    Step& step = copy_draft();
    edit([&] {
      place(step, entry, flags);
      if (!Config::kInterleavesHeads) return;
      step.head += heads_on;
      step.global_head += heads_on;
    });
  }

  FJ_DEVICE void push_blank(u32 flags) {
    item_start_ = count_;
    Step& step = copy_draft();
    edit([&] {
      make_blank(step, flags);
      if (!Config::kRelay || step.part == 0 || !has_columns()) return;
      step.scale = draft_.scale;  // the other part may see something
      step.value_scale = draft_.value_scale;
    });
  }

  const StreamK& stream_k_;
  Schedule& schedule_;
  u32 count_ = 0;       // steps so far
  u32 item_start_ = 0;  // the current item's first
};

}  // namespace fj
