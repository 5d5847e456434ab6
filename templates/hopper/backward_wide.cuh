// dK and dV for heads so wide that one consumer cannot hold both. The two then work on the same 64
// keys. The first computes S, P and dV, and hands P to the second, which computes dP, dS and dK.
// Each has the tensor cores while the other is between its products.
#pragma once

#include "hopper/handover.cuh"
#include "hopper/key_walk.cuh"
#include "hopper/stored_ds.cuh"

namespace fj {

constexpr int kHandovers = 2;

class Backward {
 public:
  struct Storage : KeyWalkStorage<Handover[kHandovers]> {
    Ring<kHandovers> handover_ring;

    FJ_DEVICE void init() {
      init_loads(1, 1);
      handover_ring.init(kGroupWarps, kGroupWarps);
    }
  };

  FJ_DEVICE static void load(const HopperBackward& p, const Bindings&, Storage& shared) {
    shared.load(p);
  }

  FJ_DEVICE static void consume(const HopperBackward& p, const Bindings& bindings, Storage& shared,
                                int group) {
    Backward consumer(p, bindings, shared);
    if (group == 0) {
      for (; shared.item_begins_at(consumer.n_); ++consumer.item_) consumer.find_dv();
    } else {
      for (; shared.item_begins_at(consumer.n_); ++consumer.item_) consumer.find_dk();
    }
  }

 private:
  FJ_DEVICE Backward(const HopperBackward& p, const Bindings& bindings, Storage& shared)
      : p_(p), bindings_(bindings), shared_(shared) {}

  FJ_DEVICE const Step& step(u32 n) const { return shared_.schedule.steps[n]; }
  FJ_DEVICE const auto& keys() const { return shared_.k[item_ % Config::kHeldKeyStages]; }
  FJ_DEVICE const auto& values() const { return shared_.v[item_ % Config::kItemStages]; }
  FJ_DEVICE const auto& queries(u32 n) const { return shared_.q[n % Config::kStages]; }
  FJ_DEVICE const auto& dout(u32 n) const { return shared_.dout[n % Config::kValueStages]; }
  FJ_DEVICE Handover& handover() const { return shared_.exchange[n_ % kHandovers]; }
  FJ_DEVICE auto score_gradient() const {
    return ScoreGradient(p_, bindings_, step(n_), ThreadRows(Layout::first_row()),
                         ColumnStatistics(shared_.statistics[n_ % Config::kStages], step(n_)));
  }

  // The next step's scores are queued right behind this step's product.
  FJ_DEVICE void find_dv() {
    float dv[accumulators(Config::kValueDim)];
    begin_sums(p_, step(n_), dv);
    float s[kScores];
    u32 weights[kScores / 2];
    shared_.k_ring.wait(item_);
    multiply(s, AlongColumns(keys()), AlongColumns(queries(n_)), false);
    await_products<0>(s);
    for (;; ++n_) {
      const bool is_last = (step(n_).flags & Step::kLast) != 0;
      fetch_bias(p_.walk, step(n_), bindings_, ThreadRows(Layout::first_row()));
      auto gradient = score_gradient();
      gradient.find_mask();
      const bool handover_is_free = shared_.handover_ring.is_free(n_);
      const bool dout_is_in = shared_.dout_ring.is_full(n_);
      gradient.shift_large_rows(s, [] {});
      gradient.begin(s);
      Barrier& full = shared_.handover_ring.acquire(n_, handover_is_free);
      handover().write(s);
      shared_.handover_ring.arrive_as_warp(full);
      gradient.finish_weights(s);
      to_operand(weights, s);
      const bool queries_are_in = shared_.q_ring.is_full(n_ + 1);
      shared_.dout_ring.wait(n_, dout_is_in);
      pin(dv);
      pin(weights);
      if (is_last) break;
      multiply(dv, weights, DownRows(dout(n_)), true);
      shared_.q_ring.release(n_);
      shared_.q_ring.wait(n_ + 1, queries_are_in);
      multiply(s, AlongColumns(keys()), AlongColumns(queries(n_ + 1)), false);
      await_products<1>(dv, weights);
      shared_.dout_ring.release(n_);
      await_products<0>(s);
    }
    multiply(dv, weights, DownRows(dout(n_)), true);
    shared_.q_ring.release(n_);
    shared_.k_ring.release(item_);
    await_products<0>(dv, weights);
    shared_.dout_ring.release(n_);
    const Step& last = step(n_++);
    if (hand_off_sums(p_, last, dv)) return;
    store_gradient<Config::kValueDim>(p_.dv, ThreadRows(Layout::first_row()).in(last), dv,
                                      value_gradient_factor(p_.walk.problem), p_.add_dkv);
  }

  FJ_DEVICE void find_dk() {
    float dk[accumulators(Config::kHeadDim)];
    begin_sums(p_, step(n_), dk);
    shared_.v_ring.wait(item_);
    bool dout_is_in = false;
    CarriedSums carried;
    for (u32 flags = 0; (flags & Step::kLast) == 0; ++n_) {
      float s[kScores];
      float dp[kScores];
      shared_.dout_ring.wait(n_, dout_is_in);
      multiply(dp, AlongColumns(values()), AlongColumns(dout(n_)), false);
      shared_.q_ring.wait(n_);
      flags = step(n_).flags;
      auto gradient = score_gradient();
      if (!kWeightsFirst) fetch_bias(p_.walk, step(n_), bindings_, ThreadRows(Layout::first_row()));
      gradient.resume();
      await_products<0>(dp);
      shared_.dout_ring.release(n_);
      shared_.v_ring.release_if((flags & Step::kLast) != 0, item_);
      shared_.handover_ring.wait(n_);
      handover().read(s);
      const GradientTerms terms = gradient.finish(s, dp);

      u32 ds[kScores / 2];
      to_operand(ds, dp);
      pin(dk);
      pin(ds);
      multiply(dk, ds, DownRows(queries(n_)), true);
      shared_.handover_ring.release(n_);
      store_ds(p_, step(n_), 0, ds);
      dout_is_in = shared_.dout_ring.is_full(n_ + 1);
      InputGradients(p_, bindings_, step(n_), ThreadRows(Layout::first_row()), terms)
          .deliver(carried, step(n_).ends_head());
      await_products<0>(dk, ds);
      shared_.q_ring.release(n_);
    }
    if (hand_off_sums(p_, step(n_ - 1), dk)) return;
    store_gradient<Config::kHeadDim>(p_.dk, ThreadRows(Layout::first_row()).in(step(n_ - 1)), dk,
                                     p_.walk.problem.scale, p_.add_dkv);
  }

  const HopperBackward& p_;
  const Bindings& bindings_;
  Storage& shared_;
  u32 n_ = 0;
  u32 item_ = 0;
};

}  // namespace fj
