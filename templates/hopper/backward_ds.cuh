// The split form's dQ = dS K, from a dS that was stored. A work item is a tile of queries that
// walks the keys, and each consumer has a cell of each step.
#pragma once

#include "hopper/stored_ds.cuh"

namespace fj {

struct BackwardDs {
  struct Storage {
    Tile<kCellSize, kCellSize> ds[Config::kStages][Config::kConsumers];
    Tile<kCellSize, Config::kHeadDim> k[Config::kStages];
    Schedule schedule;
    Ring<Config::kStages> ring;

    FJ_DEVICE void init() { ring.init(1 + Config::kConsumers, Config::kConsumers * kGroupWarps); }
  };

  FJ_DEVICE static void load(const HopperBackward& p, const Bindings&, Storage& shared) {
    if (!elect_one()) return;
    for (u32 n = 0;; ++n) {
      const Step& step = shared.schedule.steps.wait(n);
      const bool is_end = (step.flags & Step::kEnd) != 0;
      Barrier& full = shared.ring.acquire(n);
      FJ_NO_UNROLL
      for (int group = 0; group < Config::kConsumers; ++group) {
        const int row = step.rows.row + group * kCellSize;
        shared.ds[n % Config::kStages][group].load(
            p.ds_map, p.ds, step.column_slot, stored_head(p.walk, step),
            {row, 0, is_stored(step, group) ? kCellSize : 0}, full);
      }
      shared.k[n % Config::kStages].load(p.k_map, p.k, step.batch_entry, step.kv_head, step.columns,
                                         full);
      if (is_end) return;
      shared.schedule.steps.mark_loaded(n);
    }
  }

  FJ_DEVICE static void consume(const HopperBackward& p, const Bindings&, Storage& shared,
                                int group) {
    const StepQueue& steps = shared.schedule.steps;
    ThreadRows rows(0);
    rows.positions = for_rows([&](int r) {
      return group * kCellSize + query_in_cell(Layout::first_row() + Layout::row_at(r));
    });
    for (u32 n = 0;;) {
      shared.ring.wait(n);
      if ((steps[n].flags & Step::kEnd) != 0) return;
      float dq[accumulators(Config::kHeadDim)] = {};
      pin(dq);
      for (u32 flags = 0; (flags & Step::kLast) == 0; ++n) {
        shared.ring.wait(n);
        flags = steps[n].flags;
        multiply(dq, DownRows(shared.ds[n % Config::kStages][group]),
                 DownRows(shared.k[n % Config::kStages]), true);
        await_products<0>(dq);
        shared.ring.release(n);
      }
      store_gradient<Config::kHeadDim>(p.dq, rows.in(steps[n - 1]), dq, p.walk.problem.scale,
                                       p.add_dq);
    }
  }

 private:
  // Any cell with a pair that is visible has been stored, and the others count as zeros.
  FJ_DEVICE static bool is_stored(const Step& step, int group) {
    const int query = step.rows.position + group * kCellSize;
    const Interval keys{step.columns.position, step.columns.position + step.columns.loaded - 1};
    const Interval seen = step.limits.seen_by_any({query, query + kCellSize - 1}) & keys;
    return !step.limits.offsets.empty() && !seen.empty();
  }
};

}  // namespace fj
