// The split form's dQ. As in the forward pass, a work item is a tile of queries that walks the
// keys.
#pragma once

#include "common/score_gradient.cuh"
#include "hopper/tile.cuh"

namespace fj {

struct BackwardDq {
  using QueryTile = Tile<kGroupRows, Config::kHeadDim>;
  using DoutTile = Tile<kGroupRows, Config::kValueDim>;

  struct Storage {
    QueryTile q[Config::kConsumers][Config::kItemStages];
    DoutTile dout[Config::kConsumers][Config::kItemStages];
    Tile<Config::kTileKeys, Config::kHeadDim> k[Config::kStages];
    Tile<Config::kTileKeys, Config::kValueDim> v[Config::kValueStages];
    Schedule schedule;
    Ring<Config::kItemStages> item_ring[Config::kConsumers];
    Ring<Config::kStages> k_ring;
    Ring<Config::kValueStages> v_ring;

    FJ_DEVICE void init() {
      for (auto& ring : item_ring) ring.init(2, kGroupWarps);
      k_ring.init(1, Config::kConsumers * kGroupWarps);
      v_ring.init(1, Config::kConsumers * kGroupWarps);
    }
  };

  FJ_DEVICE static void on_draw(const HopperBackward& p, int, const Step* item) {
    if (item == nullptr) return;
    prefetch_groups(*item, [&](TileSide rows) {
      QueryTile::prefetch(p.q_map, p.q, item->batch_entry, item->head, rows);
      DoutTile::prefetch(p.dout_map, p.dout, item->batch_entry, item->head, rows);
    });
  }

  FJ_DEVICE static void load(const HopperBackward& p, const Bindings&, Storage& shared) {
    if (!elect_one()) return;
    for (u32 n = 0, item = 0;; ++n) {
      const Step& step = shared.schedule.steps.wait(n);
      const bool is_first = (step.flags & Step::kFirst) != 0;
      shared.k[n % Config::kStages].load(p.k_map, p.k, step.batch_entry, step.kv_head, step.columns,
                                         shared.k_ring.acquire(n));
      if ((step.flags & Step::kEnd) != 0) return;
      shared.v[n % Config::kValueStages].load(p.v_map, p.v, step.batch_entry, step.kv_head,
                                              step.columns, shared.v_ring.acquire(n));
      if (is_first) load_item(p, shared, step, item++);
      shared.schedule.steps.mark_loaded(n);
    }
  }

  FJ_DEVICE static void consume(const HopperBackward& p, const Bindings& bindings, Storage& shared,
                                int group) {
    const StepQueue& steps = shared.schedule.steps;
    const ThreadRows rows(group * kGroupRows + first_row());
    const Turns turns(group);
    for (u32 n = 0, item = 0;; ++item) {
      shared.k_ring.wait(n);
      if ((steps[n].flags & Step::kEnd) != 0) return;
      RowStatistics statistics(p, steps[n], rows);
      float dq[accumulators(Config::kHeadDim)] = {};
      shared.item_ring[group].wait(item);

      for (u32 flags = 0; (flags & Step::kLast) == 0; ++n) {
        const auto& keys = shared.k[n % Config::kStages];
        float s[kScores];
        float dp[kScores];
        shared.k_ring.wait(n);
        flags = steps[n].flags;
        turns.take();
        multiply(s, AlongColumns(shared.q[group][item % Config::kItemStages]), AlongColumns(keys),
                 false);
        if ((flags & Step::kFirst) != 0) statistics.settle();
        ScoreGradient gradient(p, bindings, steps[n], rows, statistics);
        gradient.shift_large_rows(s, [&] { await_products<0>(s); });
        shared.v_ring.wait(n);
        multiply(dp, AlongColumns(shared.dout[group][item % Config::kItemStages]),
                 AlongColumns(shared.v[n % Config::kValueStages]), false);
        turns.pass();
        await_products<1>(s);
        gradient.begin(s);
        pin(s);
        await_products<0>(dp);
        shared.v_ring.release(n);
        if ((flags & Step::kLast) != 0) shared.item_ring[group].release(item);
        gradient.finish(s, dp);

        u32 ds[kScores / 2];
        to_operand(ds, dp);
        pin(ds);
        pin(dq);
        multiply(dq, ds, DownRows(keys), true);
        await_products<0>(dq, ds);
        shared.k_ring.release(n);
      }
      store_gradient<Config::kHeadDim>(p.dq, rows.in(steps[n - 1]), dq, p.walk.problem.scale,
                                       p.add_dq);
    }
  }

 private:
  FJ_DEVICE static void load_item(const HopperBackward& p, Storage& shared, const Step& step,
                                  u32 item) {
    FJ_NO_UNROLL
    for (int group = 0; group < Config::kConsumers; ++group) {
      const TileSide rows = group_rows(step, group);
      const u32 stage = item % Config::kItemStages;
      Barrier& full = shared.item_ring[group].acquire(item);
      shared.q[group][stage].load(p.q_map, p.q, step.batch_entry, step.head, rows, full);
      shared.dout[group][stage].load(p.dout_map, p.dout, step.batch_entry, step.head, rows, full);
    }
  }
};

}  // namespace fj
