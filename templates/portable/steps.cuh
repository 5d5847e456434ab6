// The steps of a block whose warps all compute. A warp of its own for the scheduler would take as
// many registers as any other, so the first warp refills a ring of steps now and then.
#pragma once

#include "common/tile_walk.cuh"
#include "common/walk_checks.cuh"
#include "portable/tile.cuh"

namespace fj {

// How many steps ahead of the products their loads start.
constexpr int kLead = Config::kStages > 1 ? Config::kStages - 1 : 1;

// Where the walk goes on. Its steps have no kLast: an item ends where the next has kFirst.
struct Cursor {
  int count = 0;  // steps so far
  Interval entries = {0, -1};
  Interval heads = {0, -1};
  u32 next_flags = 0;  // kFirst while the item has no step
  int draws = 0;
};

struct Schedule {
  static constexpr int kDepth = 16;

  FJ_DEVICE Step& operator[](u32 n) { return ring[n % kDepth]; }

  Step ring[kDepth];
  Draft draft;
  Cursor cursor;
  struct NoKeys {};
  If<Config::kGathersKeys, GatheredKeys[kLead + 1], NoKeys> gathered;
};

class Refill : TileWalk {
 public:
  FJ_DEVICE Refill(const Walk& walk, const Bindings& bindings, Schedule& schedule)
      : TileWalk(walk, bindings, schedule.draft), schedule_(schedule), at_(schedule.cursor) {}

  // The whole warp calls. After the block's last item come steps with kEnd, as many as are asked
  // for.
  FJ_DEVICE void up_to(int count) {
    while (at_.count < count) {
      if (!at_.entries.empty()) {
        queue_entries();
      } else if (!at_.heads.empty()) {
        at_.entries = begin_columns(at_.heads.min++);
      } else if (at_.next_flags != 0) {
        edit([&] { make_blank(schedule_[at_.count] = draft_, at_.next_flags); });
        ++at_.count;
        at_.next_flags &= Step::kEnd;
      } else {
        draw_item();
      }
    }
    edit([&] { schedule_.cursor = at_; });
  }

 private:
  // The ring also holds the steps in use, and those whose loads have started.
  static constexpr int kBatch = Schedule::kDepth - kLead - 2;

  FJ_DEVICE void draw_item() {
    if (at_.draws == 0) begin_walk();
    const TileCounter<Config::kOrderedDq> counter(walk_.order, num_work_indices());
    int work_index = 0;
    if (!work_index_goes_on()) {
      if (at_.draws == (Config::kOrderedDq ? 0 : 1)) counter.open();
      work_index = counter.next(at_.draws++ == 0);
    }
    if (work_index >= num_work_indices()) {
      at_.next_flags = Step::kEnd;
      end_walk();
    } else if (begin_item(work_index)) {
      at_.next_flags = Step::kFirst;
      if (has_columns()) at_.heads = begin_heads();
    }
  }

  // From the last entry down, a lane for each.
  FJ_DEVICE void queue_entries() {
    const int entry = at_.entries.max - lane_index();
    const u32 flags = entry >= at_.entries.min ? classify(entry) : kEmpty;
    const u32 live = ballot(flags != kEmpty);
    const int rank = count_bits(live & ((1U << lane_index()) - 1));
    if (flags != kEmpty && rank < kBatch) {
      place(schedule_[at_.count + rank] = draft_, entry,
            rank == 0 ? flags | at_.next_flags : flags);
    }
    const u32 left_over = ballot(flags != kEmpty && rank >= kBatch);
    at_.entries.max -= left_over != 0 ? lowest_bit(left_over) : kWarpThreads;
    at_.count += least(count_bits(live), kBatch);
    if (live != 0) {
      at_.next_flags = 0;
    } else if (Variant::kHasResidual) {
      const u32 groups = promising_groups(at_.entries);
      at_.entries.max -= (groups != 0 ? lowest_bit(groups) : kWarpThreads) * kWarpThreads;
    }
  }

  Schedule& schedule_;
  Cursor at_;
};

// `Kernel` has a Storage with `schedule`, and:
//   start()      starts the copies of the first item's tiles and of the first kLead steps
//   landed(n)    runs when this thread's own copies for step n are in
//   compute(n, is_first, is_last)  runs when all are, and all warps have left step n - 1
template <class Kernel, class Parameters>
FJ_DEVICE void run_steps(const Parameters& p, const Bindings& bindings) {
  using Storage = typename Kernel::Storage;
  static_assert(sizeof(Storage) <= Config::kSharedBytes);
  static_assert(sizeof(Parameters) == Config::kParameterBytes, "host and device disagree");
  Storage& shared = shared_storage<Storage>();
  Schedule& schedule = shared.schedule;
  if (thread_index() == 0) {
    schedule.draft.step = Step{};
    schedule.cursor = Cursor{};
  }
  if (Config::kDecode && warp_index() == Config::kWarps - 1) prefetch_indices(p.walk);
  wait_for_previous_kernel();
  if (Config::kDecode && shuffle(warp_index(), 0) < Config::kSurveyWarps)
    survey_batch(p.walk, bindings, schedule.draft);
  sync_block();
  // The last warp is idle while the first schedules. The shuffle tells the assembler that it stays
  // together.
  if ((Config::kDecode || Config::kPacked) && shuffle(warp_index(), 0) == Config::kWarps - 1) {
    check_indices(p.walk);
  }

  Kernel kernel(p, bindings, shared);
  // Round -1 only schedules: a second copy of the walk's code would add a third to the compile.
  u32 flags = 0;
  for (int n = -1; (flags & Step::kEnd) == 0; ++n) {
    const int needed = n + kLead + 1;
    if (warp_index() == 0 && schedule.cursor.count < needed) {
      Refill(p.walk, bindings, schedule).up_to(needed);
    }
    const bool is_first = (flags & Step::kFirst) != 0;
    // Any item's tiles but the first's were asked for after the steps in flight.
    if (kLead > 1 && n > 0 && is_first) await_copies<0>();
    await_copies<kLead - 1>();
    if (n >= 0) kernel.landed(n);
    sync_block();
    flags = schedule[n + 1].flags;
    if (n < 0) {
      kernel.start();
    } else {
      kernel.compute(n, is_first, (flags & Step::kFirst) != 0);
    }
  }
  await_copies<0>();
}

}  // namespace fj
