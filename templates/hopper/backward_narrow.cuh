// dK, dV and, if fused, dQ for heads of up to 128: each of two consumers holds 64 of the keys.
//
// dQ needs both consumers' dS, so it runs one step late. They then take turns on the tensor cores
// instead of meeting at a barrier, and passing the turn also says that dS has been written.
// It stays late across items, so that one consumer multiplies while the other stores dK and dV.
#pragma once

#include "hopper/dq_clearing.cuh"
#include "hopper/dq_staging.cuh"
#include "hopper/key_walk.cuh"
#include "hopper/stored_ds.cuh"

namespace fj {

// dS', with a row for each key.
using GradientTile = Tile<Config::kTileKeys, Config::kTileQueries>;

template <bool Fused>
struct NarrowExchange {
  GradientTile ds[2];
  DqBlock dq[Config::kConsumers];
};
template <>
struct NarrowExchange<false> {};

template <bool Fused>
class NarrowBackward {
 public:
  struct Storage : KeyWalkStorage<NarrowExchange<Fused>> {
    DqChannel dq_channel[Config::kConsumers];

    FJ_DEVICE void init() {
      this->init_loads(Config::kConsumers, Config::kConsumers);
      for (DqChannel& channel : dq_channel) channel.init();
    }
  };

  FJ_DEVICE static void on_draw(const HopperBackward& p, int work_index, const Step*) {
    if (Fused && Config::kClearDqAhead) DqClearing(p, work_index).run();
  }

  FJ_DEVICE static void load(const HopperBackward& p, const Bindings&, Storage& shared) {
    shared.load(p);
  }

  FJ_DEVICE static void assist(const HopperBackward& p, Storage& shared, int group) {
    if constexpr (Fused)
      shared.dq_channel[group].drain(p, shared.schedule.steps, shared.exchange.dq[group], group);
  }

  FJ_DEVICE static void consume(const HopperBackward& p, const Bindings& bindings, Storage& shared,
                                int group) {
    NarrowBackward consumer(p, bindings, shared, group);
    shared.fetch_bias_of(0, p.walk, bindings, consumer.rows());
    for (; shared.item_begins_at(consumer.n_); ++consumer.item_) consumer.run_item();
    if constexpr (Fused) {
      if (consumer.n_ > 0) consumer.finish_dq(consumer.item_ - 1);
      shared.dq_channel[group].close(consumer.n_);
    }
  }

 private:
  // A score function, or a mask that is no band, leaves no register for it.
  static constexpr bool kKeepsDqAddress = Fused && !Variant::kHasResidual && !Variant::kHasScore;

  FJ_DEVICE NarrowBackward(const HopperBackward& p, const Bindings& bindings, Storage& shared,
                           int group)
      : p_(p), bindings_(bindings), shared_(shared), group_(group), ping_pong_(group) {
    // The shuffle keeps the assembler from working it out again in each step.
    if constexpr (kKeepsDqAddress)
      dq_address_ = shuffle(shared.exchange.dq[group].address(p), lane_index());
  }

  FJ_DEVICE ThreadRows rows() const {
    return ThreadRows(group_ * kGroupRows + Layout::first_row());
  }
  FJ_DEVICE const auto& keys() const { return shared_.k[item_ % Config::kHeldKeyStages]; }
  FJ_DEVICE const auto& values() const { return shared_.v[item_ % Config::kItemStages]; }
  FJ_DEVICE const auto& queries() const { return shared_.q[n_ % Config::kStages]; }
  FJ_DEVICE const auto& dout() const { return shared_.dout[n_ % Config::kValueStages]; }

  FJ_DEVICE void run_item() {
    begin_sums(p_, shared_.schedule.steps[n_], dk_, dv_);
    shared_.v_ring.wait(item_);
    shared_.k_ring.wait(item_);
    queries_are_in_ = true;
    dout_is_in_ = false;
    u32 dq_item = item_ - 1;
    for (u32 flags = 0; (flags & Step::kLast) == 0; ++n_) {
      shared_.q_ring.wait(n_, queries_are_in_);
      flags = shared_.schedule.steps[n_].flags;
      const GradientTerms terms = find_score_gradient(flags);
      // The branch also keeps the assembler from holding S and dP in registers beside dQ.
      if (!Fused || n_ == 0) {
        add_gradients<false>(0, terms);
      } else {
        add_gradients<Fused>(dq_item, terms);
        if (dq_item != item_) shared_.k_ring.release(dq_item);
      }
      dq_item = item_;
    }
    const Step& last = shared_.schedule.steps[n_ - 1];
    if (hand_off_sums(p_, last, dk_, dv_)) return;
    const Problem& problem = p_.walk.problem;
    const Destination to = rows().in(last);
    store_gradient<Config::kHeadDim>(p_.dk, to, dk_, problem.scale, p_.add_dkv);
    store_gradient<Config::kValueDim>(p_.dv, to, dv_, value_gradient_factor(problem), p_.add_dkv);
  }

  FJ_DEVICE GradientTerms find_score_gradient(u32 flags) {
    float s[kScores];
    float dp[kScores];
    const Step& step = shared_.schedule.steps[n_];
    ScoreGradient gradient(p_, bindings_, step, rows(),
                           ColumnStatistics(shared_.statistics[n_ % Config::kStages], step));
    gradient.find_mask();
    multiply(s, AlongColumns(keys(), group_ * kGroupRows), AlongColumns(queries()), false);
    gradient.shift_large_rows(s, [&] { await_products<0>(s); });
    shared_.dout_ring.wait(n_, dout_is_in_);
    issue_dp(dp, s);
    gradient.begin(s);
    pin(s);
    await_products<0>(dp);
    shared_.v_ring.release_if((flags & Step::kLast) != 0, item_);
    if (!Fused) shared_.k_ring.release_if((flags & Step::kLast) != 0, item_);
    const GradientTerms terms = gradient.finish(s, dp);
    to_operand(weights_, s);
    to_operand(ds_, dp);
    pin(weights_);
    pin(ds_);
    return terms;
  }

  // And waits for `s`. A warp is held up while it issues products, so the last steps of dP come
  // after that wait, where the assembler puts the exponentials between them.
  FJ_DEVICE void issue_dp(float (&dp)[kScores], float (&s)[kScores]) const {
    constexpr int kLateSteps = 4;
    const AlongColumns left(values(), group_ * kGroupRows);
    const AlongColumns right(dout());
    constexpr int kSteps = decltype(left)::kSteps;
    if constexpr (!Fused || !kWeightsFirst || kSteps <= kLateSteps) {
      multiply(dp, left, right, false);
      await_products<1>(s);
    } else {
      wgmma_fence();
      issue<0, kSteps - kLateSteps>(dp, left, right, false);
      await_products<1>(s);
      issue<kSteps - kLateSteps>(dp, left, right, false);
    }
  }

  template <bool WithDq>
  FJ_DEVICE void add_gradients(u32 dq_item, const GradientTerms& terms) {
    float dq[32];
    pin(dk_);
    pin(dv_);
    const bool staging_is_free = WithDq && shared_.dq_channel[group_].is_free(n_ - 1);
    ping_pong_.take();
    wgmma_fence();
    if constexpr (WithDq) issue_previous_dq(dq, dq_item);
    issue(dv_, weights_, DownRows(dout()), true);
    if constexpr (Fused) shared_.exchange.ds[n_ % 2].write(group_ * kGroupRows, ds_);
    issue(dk_, ds_, DownRows(queries()), true);
    if (Fused) fence_async_proxy();
    if constexpr (WithDq) await_products<2>(dq);
    ping_pong_.pass();
    queries_are_in_ = shared_.q_ring.is_full(n_ + 1);
    dout_is_in_ = shared_.dout_ring.is_full(n_ + 1);
    if constexpr (WithDq) send_previous_dq(dq, staging_is_free);
    shared_.fetch_bias_of(n_ + 1, p_.walk, bindings_, rows());
    const Step& step = shared_.schedule.steps[n_];
    store_ds(p_, step, group_, ds_);
    InputGradients(p_, bindings_, step, rows(), terms).deliver(carried_, step.ends_head());
    await_products<1>(dv_, weights_);
    shared_.dout_ring.release(n_);
    await_products<0>(dk_, ds_);
    shared_.q_ring.release(n_);
  }

  FJ_DEVICE void finish_dq(u32 item) const {
    float dq[32];
    ping_pong_.take();
    wgmma_fence();
    issue_previous_dq(dq, item);
    await_products<0>(dq);
    ping_pong_.pass();
    shared_.k_ring.release(item);
    send_previous_dq(dq, false);
  }

  // dQ = dS K over all the tile's keys, or its transpose, as DqBlock wants it.
  FJ_DEVICE void issue_previous_dq(float (&dq)[32], u32 item) const {
    constexpr bool kByQueries = DqChannel::kSplitsQueries;
    DownRows left(shared_.exchange.ds[(n_ - 1) % 2], kByQueries ? group_ : 0);
    DownRows right(shared_.k[item % Config::kHeldKeyStages], kByQueries ? 0 : group_);
    left.swap_if(!p_.dq_is_raw, right);
    issue(dq, left, right, false);
  }

  FJ_DEVICE void send_previous_dq(const float (&dq)[32], bool staging_was_free) const {
    const u32 address = kKeepsDqAddress ? dq_address_ : shared_.exchange.dq[group_].address(p_);
    shared_.dq_channel[group_].send(address, dq, p_, n_ - 1, staging_was_free);
  }

  const HopperBackward& p_;
  const Bindings& bindings_;
  Storage& shared_;
  const int group_;
  const PingPong ping_pong_;
  u32 n_ = 0;
  u32 item_ = 0;
  u32 dq_address_ = 0;
  bool queries_are_in_ = false;
  bool dout_is_in_ = false;
  float dk_[accumulators(Config::kHeadDim)];
  float dv_[accumulators(Config::kValueDim)];
  u32 weights_[kScores / 2];
  u32 ds_[kScores / 2];
  CarriedSums carried_;
};

using Backward = NarrowBackward<Config::kFused>;

}  // namespace fj
