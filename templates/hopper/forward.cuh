// The forward pass and decoding. A work item is a tile of queries, which walks the keys.
//
// All of a block's steps form one pipeline, across its items: step n's S = Q K' is computed beside
// step n - 1's O += P V, even if that finishes another item. So the loop has no prologue: the first
// step multiplies zeros, and a blank step ends the last item.
#pragma once

#include "common/max_score.cuh"
#include "hopper/forward_output.cuh"
#include "hopper/row_max.cuh"

namespace fj {

template <class Queries>
struct ForwardKernel : ForwardProducers<Queries> {
  using Storage = ForwardStorage<Queries>;

  FJ_DEVICE static void consume(const HopperForward& p, const Bindings& bindings, Storage& shared,
                                int group) {
    const auto rows = ThreadRows::of_queries(p.walk, group * kGroupRows + Layout::first_row());
    ForwardMma<Storage, RowMax::kEarlyScores> mma(p, shared, group);
    ForwardOutput output(p, shared, rows, group);
    RowMax row_max(rows);
    MaxScores max_scores;
    Softmax softmax;

    for (u32 previous = Step::kFirst | Step::kLast;; mma.advance()) {
      const bool begins_item = (previous & Step::kLast) != 0;
      const Step& step = mma.wait_for_step(begins_item);
      float s[kScores];
      mma.issue_qk_and_previous_pv(s, (previous & Step::kFirst) == 0);
      if (mma.n() == 0) fetch_bias(p.walk, step, bindings, rows);
      StepScores variant(p.walk, step, bindings, rows);
      const ScoreScale scale(p.walk, step, bindings);
      previous = variant.flags();
      mma.wait_for_qk(s, previous);
      variant.score_and_mask<kHasSpareRegisters>(s, scale,
                                                 [&](auto& scores) { row_max.see(scores); });
      if (BiasTile::kExists && (previous & Step::kEnd) == 0)
        fetch_bias(p.walk, mma.wait_for_next_step(), bindings, rows);
      max_scores.add(s);
      if ((previous & Step::kLast) != 0) max_scores.store(p, step, rows, scale);
      if (begins_item) {
        const PerRow<float> maxima = row_max.first_maxima(s);
        output.store_previous_item(mma, softmax);
        softmax = Softmax(scale, maxima);
        if ((previous & Step::kEnd) != 0) break;
        if (output.resume_item(mma, softmax)) previous &= ~Step::kFirst;
        row_max.begin_item(softmax, mma);
      }
      const auto keep = [&](int i) { return variant.survivors[i]; };
      row_max.find_weights(mma, softmax, s, keep, (previous & Step::kFirst) != 0);
    }
    output.finish();
  }

 private:
  static constexpr bool kHasSpareRegisters = !Config::kRelay && Config::kConsumers < 3;
};

using Forward = ForwardKernel<ForwardQueries>;
using Gathering = ForwardKernel<QueryHeads>;
using Decode = ForwardKernel<GatheredQueries>;

}  // namespace fj
