// A forward consumer's two products, with their waits on the buffers and on each other.
#pragma once

#include "hopper/forward_storage.cuh"

namespace fj {

// P V is issued as two groups if `EarlyScores` is not 0. Once the first has ended, that many new
// weights can take its registers while the second runs.
template <class Storage, int EarlyScores>
class ForwardMma {
 public:
  FJ_DEVICE ForwardMma(const HopperForward& parameters, Storage& shared, int group)
      : parameters_(parameters), shared_(shared), group_(group), ping_pong_(group) {}

  FJ_DEVICE u32 n() const { return n_; }
  // Its address is found anew, so that it keeps no register.
  FJ_DEVICE const Step& step() const { return shared_.schedule.steps[opaque(n_)]; }
  FJ_DEVICE void advance() { ++n_; }

  FJ_DEVICE const Step& wait_for_step(bool begins_item) {
    return shared_.wait_for_step(parameters_, n_, keys_are_in_, group_, begins_item, item_);
  }

  FJ_DEVICE const Step& wait_for_next_step() const {
    shared_.wait_for_keys(n_ + 1, false);
    return shared_.schedule.steps[n_ + 1];
  }

  FJ_DEVICE void issue_qk_and_previous_pv(float (&s)[kScores], bool adds_to_o) {
    const bool values_are_in = shared_.values_are_in(n_);
    const AlongColumns keys(shared_.keys(n_));
    ping_pong_.take();
    multiply(s, AlongColumns(shared_.q[group_][item_ % Config::kItemStages]), keys, false);
    shared_.wait_for_values(n_, values_are_in);
    pin(o);
    pin(p);
    const DownRows values(shared_.values(n_));
    wgmma_fence();
    if constexpr (kEarlySteps > 0) issue<0, kEarlySteps>(o, p, values, adds_to_o);
    issue<kEarlySteps>(o, p, values, adds_to_o);
    ping_pong_.pass();
  }

  FJ_DEVICE void wait_for_qk(float (&s)[kScores], u32 flags) {
    await_products<(kEarlySteps > 0 ? 2 : 1)>(s);
    shared_.release_keys(n_);
    shared_.queries.release_if((flags & Step::kLast) != 0, group_, item_);
  }
  FJ_DEVICE void wait_for_early_pv() {
    await_products<1>(*reinterpret_cast<u32(*)[EarlyScores / 2]>(p));
  }
  FJ_DEVICE void wait_for_pv() { await_products<0>(o, p); }
  // Once in each step, after `wait_for_pv`.
  FJ_DEVICE void release_values() {
    shared_.release_values(n_);
    keys_are_in_ = shared_.keys_are_in(n_ + 1);
  }

  float o[accumulators(kGroupValueDim)] = {};
  u32 p[kScores / 2] = {};

 private:
  static constexpr int kEarlySteps = 2 * EarlyScores / kProductDepth;

  const HopperForward& parameters_;
  Storage& shared_;
  const int group_;
  const PingPong ping_pong_;
  u32 n_ = 0;
  u32 item_ = ~0U;
  bool keys_are_in_ = false;
};

}  // namespace fj
