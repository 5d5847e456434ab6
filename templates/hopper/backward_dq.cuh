// The split form's dQ. As in the forward pass, a work item is a tile of queries that walks the
// keys.
#pragma once

#include "common/score_gradient.cuh"
#include "hopper/tile.cuh"

namespace fj {

class BackwardDq {
 public:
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
    BackwardDq consumer(p, bindings, shared, group);
    consumer.fetch_bias_of(0);
    for (; consumer.item_begins(); ++consumer.item_) consumer.run_item();
  }

 private:
  FJ_DEVICE BackwardDq(const HopperBackward& p, const Bindings& bindings, Storage& shared,
                       int group)
      : p_(p),
        bindings_(bindings),
        shared_(shared),
        group_(group),
        rows_(group * kGroupRows + Layout::first_row()),
        ping_pong_(group) {}

  FJ_DEVICE const Step& step(u32 n) const { return shared_.schedule.steps[n]; }
  FJ_DEVICE const auto& queries() const { return shared_.q[group_][item_ % Config::kItemStages]; }
  FJ_DEVICE const auto& dout() const { return shared_.dout[group_][item_ % Config::kItemStages]; }
  FJ_DEVICE const auto& keys() const { return shared_.k[n_ % Config::kStages]; }
  FJ_DEVICE const auto& values() const { return shared_.v[n_ % Config::kValueStages]; }

  FJ_DEVICE bool item_begins() const {
    shared_.k_ring.wait(n_);
    return (step(n_).flags & Step::kEnd) == 0;
  }

  FJ_DEVICE void fetch_bias_of(u32 n) const {
    if (!BiasTile::kExists) return;
    shared_.k_ring.wait(n);
    if ((step(n).flags & Step::kEnd) == 0) fetch_bias(p_.walk, step(n), bindings_, rows_);
  }

  FJ_DEVICE void run_item() {
    RowStatistics statistics(p_, step(n_), rows_);
    float dq[accumulators(Config::kHeadDim)];
    begin_sums(p_, step(n_), dq);
    shared_.item_ring[group_].wait(item_);
    for (u32 flags = 0; (flags & Step::kLast) == 0; ++n_) {
      shared_.k_ring.wait(n_);
      flags = step(n_).flags;
      u32 ds[kScores / 2];
      const GradientTerms terms = find_score_gradient(ds, statistics, flags);
      pin(dq);
      multiply(dq, ds, DownRows(keys()), true);
      fetch_bias_of(n_ + 1);
      CarriedSums unused;
      InputGradients(p_, bindings_, step(n_), rows_, terms).deliver(unused, false);
      await_products<0>(dq, ds);
      shared_.k_ring.release(n_);
    }
    if (hand_off_sums(p_, step(n_ - 1), dq)) return;
    store_gradient<Config::kHeadDim>(p_.dq, rows_.in(step(n_ - 1)), dq, p_.walk.problem.scale,
                                     p_.add_dq);
  }

  FJ_DEVICE GradientTerms find_score_gradient(u32 (&ds)[kScores / 2], RowStatistics& statistics,
                                              u32 flags) const {
    float s[kScores];
    float dp[kScores];
    ping_pong_.take();
    multiply(s, AlongColumns(queries()), AlongColumns(keys()), false);
    if ((flags & Step::kFirst) != 0) statistics.settle();
    ScoreGradient gradient(p_, bindings_, step(n_), rows_, statistics);
    gradient.find_mask();
    gradient.shift_large_rows(s, [&] { await_products<0>(s); });
    shared_.v_ring.wait(n_);
    multiply(dp, AlongColumns(dout()), AlongColumns(values()), false);
    ping_pong_.pass();
    await_products<1>(s);
    gradient.begin(s);
    pin(s);
    await_products<0>(dp);
    shared_.v_ring.release(n_);
    if ((flags & Step::kLast) != 0) shared_.item_ring[group_].release(item_);
    const GradientTerms terms = gradient.finish(s, dp);
    to_operand(ds, dp);
    pin(ds);
    return terms;
  }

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

  const HopperBackward& p_;
  const Bindings& bindings_;
  Storage& shared_;
  const int group_;
  const ThreadRows rows_;
  const PingPong ping_pong_;
  u32 n_ = 0;
  u32 item_ = 0;
};

}  // namespace fj
