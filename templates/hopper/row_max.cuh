// The forward loop's policy for its rows' maxima. `find_weights` turns a step's S into P, and
// rescales O if a maximum is updated. Warps may disagree on that, but all come to the same waits.
#pragma once

#include "common/softmax.cuh"
#include "hopper/forward_mma.cuh"

namespace fj {

// Finds them in every step, between the score function's instructions or while P V runs.
class EagerRowMax {
 public:
  static constexpr int kEarlyScores = 0;

  FJ_DEVICE explicit EagerRowMax(const ThreadRows&) {}

  FJ_DEVICE void see(const float (&s)[kScores]) { of_lanes_ = Softmax::lane_maxima_of(s); }
  FJ_DEVICE PerRow<float> first_maxima(const auto&) const { return Softmax::maxima_of(of_lanes_); }
  FJ_DEVICE void begin_item(const Softmax&, const auto&) {}

  FJ_DEVICE void find_weights(auto& mma, Softmax& softmax, float (&s)[kScores], auto keep,
                              bool is_first) {
    PerRow<float> shrink{};
    const bool must_update = softmax.must_update(of_lanes_);
    if (must_update) {
      if (!is_first) shrink = softmax.update(Softmax::maxima_of(of_lanes_));
      softmax.shift_large_rows(s);
    }
    mma.wait_for_pv();
    mma.release_values();
    const PerRow<float> sums = softmax.weigh<0, kScores>(mma.p, s, keep);
    if (must_update & !is_first) scale_rows(mma.o, shrink);
    softmax.add(sums);
  }

 private:
  PerRow<float> of_lanes_;
};

// Finding them costs a quarter of the softmax, and rarely changes anything. So this goes without,
// and repeats a step's weights if they show that it would have. The bits are the same. A warp
// whose rows are all hidden skips its exponentials, which costs the other steps nothing.
class LazyRowMax {
 public:
  // A quarter of the keys is the best share.
  static constexpr int kEarlyScores =
      Config::kEarlyWeights ? Config::kTileKeys / 4 / kProductDepth * kProductDepth / 2 : 0;

  FJ_DEVICE explicit LazyRowMax(const ThreadRows& rows) : rows_(rows) {}

  FJ_DEVICE void see(const auto&) {}
  FJ_DEVICE PerRow<float> first_maxima(const auto& s) const { return Softmax::maxima_of(s); }
  // A mask leaves hidden rows without a maximum. Without one, rows beyond the item's have theirs.
  FJ_DEVICE void begin_item(const Softmax& softmax, const auto& mma) {
    needs_maxima_ = softmax.needs_maxima() | (kOnlyEndCuts && rows_.are_hidden_in(mma.step()));
  }

  // As a loop this would be shorter, but the assembler makes that 3% slower.
  FJ_DEVICE void find_weights(auto& mma, Softmax& softmax, float (&s)[kScores], auto keep,
                              bool is_first) {
    PerRow<float> sums{};
    if constexpr (kEarlyScores > 0) {
      mma.wait_for_early_pv();
      // The branch also keeps the assembler from moving the next wait ahead of these.
      if (!needs_maxima_) sums = softmax.weigh<0, kEarlyScores>(mma.p, s, keep);
    }
    mma.wait_for_pv();
    mma.release_values();
    bool finds_maxima = needs_maxima_;  // left as it is in most steps, which frees a register
    if (!finds_maxima) {
      sums = softmax.weigh<kEarlyScores, kScores>(mma.p, s, keep, sums);
      finds_maxima = Softmax::may_be_too_large(mma.p, sums);
    }
    if (finds_maxima) {
      if (rows_.are_hidden_in(mma.step())) {
        FJ_UNROLL
        for (u32& pair : mma.p) pair = 0;
        pin(mma.p);  // or the zeros are written ahead of the branch
        sums = {};
      } else {
        if (is_first || update(mma, softmax, s)) softmax.shift_large_rows(s);
        sums = softmax.weigh<0, kScores>(mma.p, s, keep);
      }
    }
    softmax.add(sums);
  }

 private:
  // False if there was no need.
  FJ_DEVICE bool update(auto& mma, Softmax& softmax, const float (&s)[kScores]) {
    const PerRow<float> maxima = Softmax::maxima_of(s);
    const bool must_update = softmax.must_update(maxima);
    if (must_update) scale_rows(mma.o, softmax.update(maxima));
    needs_maxima_ = softmax.needs_maxima();
    return must_update;
  }

  const ThreadRows& rows_;
  bool needs_maxima_ = true;
};

using RowMax = If<Config::kGuessPeaks != 0, LazyRowMax, EagerRowMax>;

}  // namespace fj
