// dK, dV and, if fused, dQ for heads so wide that one consumer cannot hold both dK and dV. Both
// then work on the same 64 keys. The first computes S, P, dS and dV. The second only multiplies: it
// sends dP a step ahead, and turns the dS that comes back into dK and dQ.
#pragma once

#include "hopper/key_walk.cuh"

namespace fj {

struct WideExchange {
  GradientTile ds[2];
  Floats4 dp[kScores / 4][kGroupThreads];  // from each thread to its twin
};

class Backward {
 public:
  struct Storage : KeyWalkStorage<WideExchange> {
    Ring<2> ds_ring;
    Ring<1> dp_ring;

    FJ_DEVICE void init() {
      init_loads(1);
      ds_ring.init(kGroupWarps, kGroupWarps);
      dp_ring.init(kGroupWarps, kGroupWarps);
    }
  };

  FJ_DEVICE static void load(const BackwardParameters& p, Storage& shared) { shared.load(p); }

  FJ_DEVICE static void consume(const BackwardParameters& p, const Bindings& bindings,
                                Storage& shared, int group) {
    u32 n = 0;
    if (group == 0) {
      for (u32 item = 0; shared.item_begins_at(n); ++item) find_dv(p, bindings, shared, item, n);
    } else {
      for (u32 item = 0; shared.item_begins_at(n); ++item) find_dk(p, shared, item, n);
    }
  }

 private:
  FJ_DEVICE static void find_dv(const BackwardParameters& p, const Bindings& bindings,
                                Storage& shared, u32 item, u32& n) {
    const StepQueue& steps = shared.schedule.steps;
    float dv[accumulators(Config::kValueDim)] = {};
    shared.k_ring.wait(item);
    for (u32 flags = 0; (flags & Step::kLast) == 0; ++n) {
      shared.q_ring.wait(n);
      flags = steps[n].flags;
      float s[kScores];
      float dp[kScores];
      multiply(s, AlongColumns(shared.k[item % Config::kItemStages]),
               AlongColumns(shared.q[n % Config::kStages]), false);
      ScoreGradient gradient(p, bindings, steps[n], ThreadRows(first_row()),
                             ColumnStatistics(shared.statistics[n % Config::kStages]));
      await_products<0>(s);
      if ((flags & Step::kLast) != 0) shared.k_ring.release(item);
      gradient.begin(s);
      receive_dp(shared, n, dp);
      gradient.finish(s, dp);
      shared.q_ring.release(n);

      u32 weights[kScores / 2];
      u32 ds[kScores / 2];
      to_operand(weights, s);
      to_operand(ds, dp);
      Barrier& ds_full = shared.ds_ring.acquire(n);
      shared.ds[n % 2].write(0, ds);
      fence_async_proxy();
      shared.ds_ring.arrive_as_warp(ds_full);

      shared.dout_ring.wait(n);
      pin(dv);
      pin(weights);
      multiply(dv, weights, DownRows(shared.dout[n % Config::kValueStages]), true);
      await_products<0>(dv, weights);
      shared.dout_ring.release(n);
    }
    store_gradient<Config::kValueDim>(p.dv, ThreadRows(first_row()).in(steps[n - 1]), dv,
                                      value_gradient_factor(p.walk.problem), p.add_dkv);
  }

  FJ_DEVICE static void find_dk(const BackwardParameters& p, Storage& shared, u32 item, u32& n) {
    const StepQueue& steps = shared.schedule.steps;
    float dk[accumulators(Config::kHeadDim)] = {};
    shared.v_ring.wait(item);
    send_dp(shared, item, n);
    for (u32 flags = 0; (flags & Step::kLast) == 0; ++n) {
      shared.q_ring.wait(n);
      flags = steps[n].flags;
      if ((flags & Step::kLast) == 0) {
        send_dp(shared, item, n + 1);
      } else {
        shared.v_ring.release(item);
      }
      shared.ds_ring.wait(n);
      pin(dk);
      multiply(dk, AlongColumns(shared.ds[n % 2]), DownRows(shared.q[n % Config::kStages]), true);
      await_products<0>(dk);
      shared.q_ring.release(n);
      if constexpr (Config::kFused) add_dq(p, shared, item, n);
      shared.ds_ring.release(n);
      if ((flags & (Config::kFused ? Step::kLast : Step::kFirst)) != 0) shared.k_ring.release(item);
    }
    store_gradient<Config::kHeadDim>(p.dk, ThreadRows(first_row()).in(steps[n - 1]), dk,
                                     p.walk.problem.scale, p.add_dkv);
  }

  FJ_DEVICE static void send_dp(Storage& shared, u32 item, u32 n) {
    float dp[kScores];
    shared.dout_ring.wait(n);
    multiply(dp, AlongColumns(shared.v[item % Config::kItemStages]),
             AlongColumns(shared.dout[n % Config::kValueStages]), false);
    await_products<0>(dp);
    shared.dout_ring.release(n);
    Barrier& full = shared.dp_ring.acquire(n);
    FJ_UNROLL
    for (int i = 0; i < kScores; i += 4) {
      shared.dp[i / 4][thread_index() % kGroupThreads] = {{dp[i], dp[i + 1], dp[i + 2], dp[i + 3]}};
    }
    shared.dp_ring.arrive_as_warp(full);
  }

  FJ_DEVICE static void receive_dp(Storage& shared, u32 n, float (&dp)[kScores]) {
    shared.dp_ring.wait(n);
    FJ_UNROLL
    for (int i = 0; i < kScores; i += 4) {
      const Floats4 values = shared.dp[i / 4][thread_index() % kGroupThreads];
      FJ_UNROLL
      for (int j = 0; j < 4; ++j) dp[i + j] = values.at[j];
    }
    shared.dp_ring.release(n);
  }

  // dQ = dS K, a slab at a time. No shared memory is left to stage it, so the threads add it.
  // A template, so that the split form does not ask for the instruction.
  template <class Shared>
  FJ_DEVICE static void add_dq(const BackwardParameters& p, Shared& shared, u32 item, u32 n) {
    const auto& keys = shared.k[item % Config::kItemStages];
    const Step& step = shared.schedule.steps[n];
    Destination to = ThreadRows(first_row())
                         .in(step.batch_entry, step.head, step.columns.row, step.columns.loaded);
    const float scale = p.walk.problem.scale;
    shared.k_ring.wait(item);
    FJ_UNROLL
    for (int column = 0; column < Config::kHeadDim; column += kSlabColumns) {
      float dq[kSlabColumns / 2];
      multiply(dq, DownRows(shared.ds[n % 2]), DownRows(keys, column / kSlabColumns), false);
      await_products<0>(dq);
      to.from_column = column;
      for_each_pair<kSlabColumns>(p.dq, to, [&](float* pair, int i) {
        if (column + column_at(place_of(i)) < Config::kHeadDim) {
          reduce_add(pair, dq[i] * scale, dq[i + 1] * scale);
        }
      });
    }
  }
};

}  // namespace fj
