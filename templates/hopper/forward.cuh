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

  FJ_DEVICE static void on_draw(const HopperForward& p, int ticket, const Step* item) {
    const bool is_read_at_once = Config::kDecode && ticket < num_blocks();
    if (item != nullptr && !is_read_at_once) Queries::prefetch(p, *item);
  }
  FJ_DEVICE static void load(const HopperForward& p, const Bindings& bindings, Storage& shared) {
    shared.load(p, bindings);
  }
  FJ_DEVICE static void assist(const HopperForward&, Storage& shared, int warp) {
    shared.widen(warp);
  }

  FJ_DEVICE static void consume(const HopperForward& p, const Bindings& bindings, Storage& shared,
                                int group) {
    ForwardKernel(p, bindings, shared, group).run();
  }

 private:
  // P V may be two groups. Once the first has ended, new weights can take its registers while the
  // second runs. A quarter of the keys is the best share.
  static constexpr int kEarlySteps =
      Config::kEarlyWeights && Config::kGuessPeaks ? Config::kTileKeys / 4 / kProductDepth : 0;
  static constexpr int kEarlyScores = kEarlySteps * kProductDepth / 2;
  static constexpr int kValueGroups = kEarlySteps > 0 ? 2 : 1;
  // With a relay or a third consumer, replace_beyond_end would spill.
  static constexpr bool kMayTakeShortcut = !Config::kRelay && Config::kConsumers < 3;

  FJ_DEVICE ForwardKernel(const HopperForward& p, const Bindings& bindings, Storage& shared,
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
    for (u32 last_flags = Step::kFirst | Step::kLast;; ++n_) {
      const bool is_first = (last_flags & Step::kLast) != 0;
      const Step& step = shared_.schedule.steps[n_];
      // Behind a block's first keys its gathered queries would take microseconds.
      const bool queries_lead = Config::kDecode && n_ == 0;
      if (queries_lead) {
        shared_.schedule.steps.wait_for_first();
      } else {
        shared_.wait_for_keys(n_, keys_are_in_);
      }
      if (is_first) begin_item(step);
      if (queries_lead) shared_.wait_for_keys(0, false);

      float scores[kScores];
      issue_products(scores, (last_flags & Step::kFirst) == 0);
      const u32 flags = last_flags = step.flags;
      const float scale = Config::kDescaled ? step.scale : p_.walk.problem.scale;
      const bool is_stored = rows_.positions[0] < step.stored_rows;
      const ScorePlaces places(step, bindings_, rows_);
      await_products<kValueGroups>(scores);
      shared_.release_keys(n_);
      constexpr u32 kLastToReadQueries = Config::kQueriesInRegisters ? Step::kFirst : Step::kLast;
      shared_.queries.release_if((flags & kLastToReadQueries) != 0, group_, item_);
      const bool sees = finish_scores<kMayTakeShortcut>(scores, places, flags, scale) & is_stored;
      const bool is_blind = Config::kSkipBlindWarps && !any_lane(sees);
      if (is_first) {
        change_items(scores, scale);
        if ((flags & Step::kEnd) != 0) break;
        if (Config::kRelay && resume_item()) last_flags &= ~Step::kFirst;
      }
      weigh(scores, places, (last_flags & Step::kFirst) != 0, is_blind);
    }
    if (Config::kStagedOutput) OutputStaging::finish();
  }

  template <int From, int To>
  FJ_DEVICE auto& weights_of() {
    return *reinterpret_cast<u32(*)[(To - From) / 2]>(weights_ + From / 2);
  }

  // Of scores [From, To), going on from the `sums` of those before.
  template <int From, int To>
  FJ_DEVICE Softmax::Pair find_weights(const float (&scores)[kScores], const ScorePlaces& places,
                                       bool is_blind, Softmax::Pair sums = {}) {
    if constexpr (From == To) {
      return sums;
    } else if (is_blind) {
      FJ_UNROLL
      for (u32& word : weights_of<From, To>()) word = 0;
      pin(weights_of<From, To>());  // or the zeros are written ahead of the branch
      return {};
    } else {
      const auto survives = [&](int i) { return places.survives_dropout(p_.walk.problem, i); };
      return softmax_.weigh<From, To>(weights_, scores, survives, sums);
    }
  }

  // The warps may disagree on whether to update their maxima, but must all come to the same waits.
  FJ_DEVICE void weigh(float (&scores)[kScores], const ScorePlaces& places, bool is_first,
                       bool is_blind) {
    Softmax::Pair sums;
    if constexpr (Config::kGuessPeaks) {
      // Finding the maxima costs a quarter of the softmax, and rarely changes anything. So we go
      // without, and repeat the step's weights if they show that it would have.
      // A loop would be shorter, but the assembler makes it 3% slower.
      Softmax::Pair early{};
      if constexpr (kEarlyScores > 0) {
        await_products<1>(weights_of<0, kEarlyScores>());
        // The branch also keeps the assembler from moving the next wait ahead of these.
        if (!needs_maxima_) early = find_weights<0, kEarlyScores>(scores, places, is_blind);
      }
      await_values();
      if (!needs_maxima_) {
        sums = find_weights<kEarlyScores, kScores>(scores, places, is_blind, early);
        needs_maxima_ = Softmax::may_be_too_large(weights_, sums);
      }
      if (needs_maxima_) {
        const Softmax::Pair maxima = Softmax::maxima_of(scores);
        if (softmax_.must_update(maxima)) {
          scale_rows(out_, softmax_.update(maxima).at);
          softmax_.shift_large_rows(scores);
        }
        needs_maxima_ = softmax_.needs_maxima();
        sums = find_weights<0, kScores>(scores, places, is_blind);
      }
    } else {
      Softmax::Pair shrink{};
      bool is_updated = false;
      if (!is_first) {
        const Softmax::Pair maxima = Softmax::maxima_of(scores);
        is_updated = softmax_.must_update(maxima);
        if (is_updated) shrink = softmax_.update(maxima);
      }
      if (is_first | is_updated) softmax_.shift_large_rows(scores);
      await_values();
      sums = find_weights<0, kScores>(scores, places, is_blind);
      if (is_updated) scale_rows(out_, shrink.at);
    }
    softmax_.add(sums);
  }

  FJ_DEVICE void await_values() {
    await_products<0>(out_, weights_);
    shared_.release_values(n_);
    keys_are_in_ = shared_.keys_are_in(n_ + 1);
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
    turns_.take();
    if constexpr (Config::kQueriesInRegisters) {
      pin(queries_);
      multiply(scores, queries_, keys, false);
    } else {
      multiply(scores, AlongColumns(query_tile()), keys, false);
    }
    shared_.wait_for_values(n_, values_are_in);
    pin(out_);
    pin(weights_);
    const auto values = shared_.values(n_, group_);
    wgmma_fence();
    if constexpr (kEarlySteps > 0) issue<0, kEarlySteps>(out_, weights_, values, out_is_begun);
    issue<kEarlySteps>(out_, weights_, values, out_is_begun);
    turns_.pass();
  }

  FJ_DEVICE void change_items(const float (&scores)[kScores], float scale) {
    const Softmax::Pair maxima = Softmax::maxima_of(scores);
    store_previous_item();
    softmax_ = Softmax(scale, maxima);
    needs_maxima_ = Config::kGuessPeaks && softmax_.needs_maxima();
  }

  // True for a relay's second leg.
  FJ_DEVICE bool resume_item() {
    const Step& step = shared_.schedule.steps[n_];
    if (step.leg >= 0) return false;
    baton(step).take(out_, softmax_);
    needs_maxima_ = Config::kGuessPeaks && softmax_.needs_maxima();
    return true;
  }

  // What needs no output comes ahead of any branch, so that its shuffles and loads overlap those of
  // the maxima, and the last product.
  FJ_DEVICE void store_previous_item() {
    const Step& last = shared_.schedule.steps[n_ - 1];
    Destination to = rows_.in(last);
    to.from_column = group_ % kColumnGroups * kGroupValueDim;
    Epilogue epilogue(p_, to, softmax_, Config::kDescaled ? last.value_scale : 1);
    await_products<0>(out_, weights_);
    if (n_ == 0) return;
    if (Config::kRelay && last.leg > 0) return baton(last).give(out_, softmax_);
    epilogue.finish<kGroupValueDim>(out_, [&] {
      if (Config::kStagedOutput && p_.out.type != FloatType::fp32) {
        shared_.staging(group_).store(out_, p_, last, group_);
      } else {
        store_rows<kGroupValueDim>(p_.out, to, out_, false);
      }
    });
  }

  FJ_DEVICE auto& baton(const Step& step) const {
    return Baton<accumulators(kGroupValueDim), Softmax>::of(p_, step);
  }

  const HopperForward& p_;
  const Bindings& bindings_;
  Storage& shared_;
  const int group_;
  const ThreadRows rows_;
  const Turns turns_;
  Softmax softmax_;
  u32 n_ = 0;
  u32 item_ = ~0U;
  bool keys_are_in_ = false;
  bool needs_maxima_ = true;
  float out_[accumulators(kGroupValueDim)] = {};
  u32 weights_[kScores / 2] = {};
  u32 queries_[4 * AlongColumns<QueryTile>::kSteps] = {};
};

using Forward = ForwardKernel<CopiedQueries>;
using Decode = ForwardKernel<GatheredQueries>;

}  // namespace fj
