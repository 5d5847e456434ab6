// The forward pass and decoding. A work item is a tile of queries, which walks the keys.
//
// All of a block's steps form one pipeline, across its items: while step n's scores are computed,
// step n - 1's weights meet their values, even if that finishes another item. So the loop has no
// prologue: the first step multiplies zeros, and a blank step ends the last item.
#pragma once

#include "common/epilogue.cuh"
#include "hopper/forward_storage.cuh"

namespace fj {

template <class Queries>
class ForwardKernel {
 public:
  using Storage = ForwardStorage<Queries>;

  FJ_DEVICE static void load(const ForwardParameters& p, Storage& shared) { shared.load(p); }
  FJ_DEVICE static void assist(const ForwardParameters&, Storage& shared, int warp) {
    shared.convert(warp);
  }

  FJ_DEVICE static void consume(const ForwardParameters& p, const Bindings& bindings,
                                Storage& shared, int group) {
    ForwardKernel(p, bindings, shared, group).run();
  }

 private:
  static constexpr FloatType kWeightType =
      Config::kFp8Weights ? FloatType::e4m3 : Config::kWeightType;
  static constexpr int kWeightWords = kScores * bytes_of(kWeightType) / 4;
  static constexpr int kOutputs = accumulators(kGroupValueDim);
  using Weights = u32[kWeightWords];

  FJ_DEVICE ForwardKernel(const ForwardParameters& p, const Bindings& bindings, Storage& shared,
                          int group)
      : p_(p),
        bindings_(bindings),
        shared_(shared),
        group_(group),
        rows_(group / kColumnGroups * kGroupRows + first_row(),
              Config::kDecode ? p.walk.order.heads_per_item : 1),
        turns_(group),
        softmax_(p.walk.problem.scale) {}

  FJ_DEVICE void run() {
    bool keys_are_in = false;
    bool needs_peaks = true;
    for (u32 last_flags = Step::kFirst | Step::kLast; (last_flags & Step::kEnd) == 0; ++n_) {
      const bool is_first = (last_flags & Step::kLast) != 0;
      const Step& step = shared_.schedule.steps[n_];
      shared_.wait_for_keys(n_, keys_are_in);
      if (is_first) begin_item(step);

      float scores[kScores];
      issue_products(scores, !Config::kFp8Weights && (last_flags & Step::kFirst) == 0);
      const u32 flags = last_flags = step.flags;
      const float scale = Config::kDescaled ? step.scale : p_.walk.problem.scale;
      const bool is_stored = rows_.positions[0] < step.stored_rows;
      const ScorePlaces places(step, bindings_, rows_);
      await_products<1>(scores);
      shared_.release_keys(n_);
      constexpr u32 kLastToReadQueries = Config::kQueriesInRegisters ? Step::kFirst : Step::kLast;
      shared_.queries.release_if((flags & kLastToReadQueries) != 0, group_, item_);
      if (Config::kEarlyTest) keys_are_in = shared_.keys_are_in(n_ + 1);
      const bool sees = finish_scores(scores, places, flags, scale) & is_stored;
      const bool is_blind = Config::kSkipBlindWarps && !any_lane(sees);

      const auto weigh = [&](const Softmax& softmax, Weights& weights) {
        if (!Config::kEarlyTest) keys_are_in = shared_.keys_are_in(n_ + 1);
        if (is_blind) return weigh_nothing(weights);
        return softmax.weigh<kWeightType, Config::kPolynomials>(
            weights, scores, [&](int i) { return places.survives_dropout(p_.walk.problem, i); });
      };
      if constexpr (Config::kFp8Weights) {
        weigh_by_own_peaks(scores, is_first, scale, weigh);
      } else {
        weigh_by_anchors(scores, is_first, scale, needs_peaks, weigh);
      }
    }
    if (Config::kStagedOutput) OutputStaging::finish();
  }

  FJ_DEVICE static Softmax::Pair weigh_nothing(Weights& weights) {
    FJ_UNROLL
    for (u32& word : weights) word = 0;
    pin(weights);  // or the zeros are written ahead of the branch
    return {};
  }

  // Looking for the peaks costs a quarter of the softmax, and rarely changes anything. So we may go
  // without, and repeat the step's weights if their sums show that it would have.
  template <class Weigh>
  FJ_DEVICE void weigh_by_anchors(const float (&scores)[kScores], bool is_first, float scale,
                                  bool& needs_peaks, Weigh weigh) {
    Softmax::Pair sums;
    // With registers to spare, the weights need not wait for the product that reads the last.
    Weights early;
    for (bool is_repeat = false;; is_repeat = needs_peaks = true) {
      if (!Config::kGuessPeaks || needs_peaks || is_first) {
        move_anchors(scores, is_first, scale);
        needs_peaks = Config::kGuessPeaks && softmax_.lacks_anchor();
      }
      if (!Config::kEarlyWeights) await_values(!is_repeat);
      sums = weigh(softmax_, Config::kEarlyWeights ? early : weights_);
      if (!Config::kGuessPeaks || !(Softmax::overflows(sums) & !is_repeat)) break;
    }
    softmax_.add(sums);
    if (Config::kEarlyWeights) {
      await_values(true);
      adopt_weights(early);
    }
  }

  // The fp8 tensor cores keep 14 bits of a sum. So each step's product starts from zero, and is
  // added to the total in fp32.
  template <class Weigh>
  FJ_DEVICE void weigh_by_own_peaks(const float (&scores)[kScores], bool is_first, float scale,
                                    Weigh weigh) {
    const auto add_product = [&] {
      await_values(true);
      FJ_UNROLL
      for (int i = 0; i < kOutputs; ++i) total_[i] += out_[i] * shares_.at[half_of(i)];
    };
    const Softmax::Pair peaks = Softmax::peaks(scores);
    const Softmax own(scale, peaks);
    if (!Config::kEarlyWeights) add_product();
    Weights early;
    const Softmax::Pair sums = weigh(own, Config::kEarlyWeights ? early : weights_);
    if (!is_first & softmax_.is_outgrown_by(peaks)) {
      const Softmax::Pair shrink = softmax_.raise_anchors(peaks);
      scale_rows(total_, shrink.at);
      shares_ = shares_ * shrink;
    }
    if (Config::kEarlyWeights) {
      add_product();
      adopt_weights(early);
    }
    if (is_first) {
      end_previous_item(total_, scale);
      softmax_.raise_anchors(peaks);
      FJ_UNROLL
      for (float& sum : total_) sum = 0;
    }
    shares_ = softmax_.share_of(own);
    softmax_.add(sums * shares_);
  }

  FJ_DEVICE void adopt_weights(const Weights& early) {
    FJ_UNROLL
    for (int i = 0; i < kWeightWords; ++i) weights_[i] = early[i];
  }

  FJ_DEVICE void await_values(bool releases) {
    await_products<0>(out_, weights_);
    shared_.release_values_if(releases, n_);
  }

  FJ_DEVICE void begin_item(const Step& step) {
    shared_.queries.begin(shared_.q, p_, step, group_, ++item_);
    if (Config::kQueriesInRegisters) query_tile().read(queries_);
  }

  FJ_DEVICE const QueryTile& query_tile() const {
    return shared_.q[group_ / kColumnGroups][item_ % Config::kItemStages];
  }

  FJ_DEVICE void issue_products(float (&scores)[kScores], bool out_is_begun) {
    const bool values_are_in = shared_.values_are_in(n_);
    const auto keys = shared_.keys(n_);
    if (Config::kTakeTurns) turns_.take();
    if constexpr (Config::kQueriesInRegisters) {
      pin(queries_);
      multiply(scores, queries_, keys, false);
    } else {
      multiply(scores, AlongColumns(query_tile()), keys, false);
    }
    shared_.wait_for_values(n_, values_are_in);
    pin(out_);
    pin(weights_);
    multiply<kWeightType>(out_, weights_, shared_.values(n_, group_), out_is_begun);
    if (Config::kTakeTurns) turns_.pass();
  }

  // Ends the previous item if this step begins one, or else rescales the output if it must.
  FJ_DEVICE void move_anchors(const float (&scores)[kScores], bool is_first, float scale) {
    const Softmax::Pair peaks = Softmax::peaks(scores);
    if (!(is_first | softmax_.is_outgrown_by(peaks))) return;
    await_products<0>(out_, weights_);
    if (is_first) end_previous_item(out_, scale);
    const Softmax::Pair shrink = softmax_.raise_anchors(peaks);
    if (!is_first) scale_rows(out_, shrink.at);
  }

  FJ_DEVICE void end_previous_item(float (&out)[kOutputs], float next_scale) {
    if (n_ > 0) store_previous_item(out);
    softmax_ = Softmax(next_scale);
  }

  FJ_DEVICE void store_previous_item(float (&out)[kOutputs]) {
    const Step& last = shared_.schedule.steps[n_ - 1];
    Destination to = rows_.in(last);
    to.from_column = group_ % kColumnGroups * kGroupValueDim;
    const float value_scale = Config::kDescaled ? last.value_scale : 1;
    store_output<kGroupValueDim>(p_, to, out, softmax_, value_scale, [&] {
      if (Config::kStagedOutput && p_.out.type != FloatType::fp32) {
        shared_.staging(group_).store(p_, to, out);
      } else {
        store_rows<kGroupValueDim>(p_.out, to, out, false);
      }
    });
  }

  const ForwardParameters& p_;
  const Bindings& bindings_;
  Storage& shared_;
  const int group_;
  const ThreadRows rows_;
  const Turns turns_;
  Softmax softmax_;
  u32 n_ = 0;
  u32 item_ = ~0U;
  float out_[kOutputs] = {};
  Weights weights_ = {};
  // With fp8 weights `out_` is one step's product, and these shares of it go to the total.
  Softmax::Pair shares_ = {};
  float total_[kOutputs] = {};
  u32 queries_[4 * AlongColumns<QueryTile>::kSteps] = {};
};

using Forward = ForwardKernel<CopiedQueries>;
using Decode = ForwardKernel<GatheredQueries>;

}  // namespace fj
