// The forward loop's policy for its rows' maxima. `find_weights` turns a step's S into P, and
// rescales O if a maximum is updated. Warps may disagree on that, but all come to the same waits.
#pragma once

#include "common/softmax.cuh"
#include "hopper/forward_mma.cuh"

namespace fj {

// Finds them in every step, while P V runs.
struct EagerRowMax {
  static constexpr int kEarlyScores = 0;

  FJ_DEVICE void begin_item(const Softmax&) {}

  FJ_DEVICE void find_weights(auto& mma, Softmax& softmax, float (&s)[kScores], auto keep,
                              bool is_first) {
    PerRow<float> shrink{};
    bool is_updated = false;
    if (!is_first) {
      const PerRow<float> maxima = Softmax::maxima_of(s);
      is_updated = softmax.must_update(maxima);
      if (is_updated) shrink = softmax.update(maxima);
    }
    if (is_first | is_updated) softmax.shift_large_rows(s);
    mma.wait_for_pv();
    mma.release_values();
    const PerRow<float> sums = softmax.weigh<0, kScores>(mma.p, s, keep);
    if (is_updated) scale_rows(mma.o, shrink);
    softmax.add(sums);
  }
};

// Finding them costs a quarter of the softmax, and rarely changes anything. So this goes without,
// and repeats a step's weights if they show that it would have. The bits are the same.
class LazyRowMax {
 public:
  // A quarter of the keys is the best share.
  static constexpr int kEarlyScores =
      Config::kEarlyWeights ? Config::kTileKeys / 4 / kProductDepth * kProductDepth / 2 : 0;

  FJ_DEVICE void begin_item(const Softmax& softmax) { needs_maxima_ = softmax.needs_maxima(); }

  // As a loop this would be shorter, but the assembler makes that 3% slower.
  FJ_DEVICE void find_weights(auto& mma, Softmax& softmax, float (&s)[kScores], auto keep, bool) {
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
      const PerRow<float> maxima = Softmax::maxima_of(s);
      if (softmax.must_update(maxima)) {
        scale_rows(mma.o, softmax.update(maxima));
        softmax.shift_large_rows(s);
      }
      needs_maxima_ = softmax.needs_maxima();
      sums = softmax.weigh<0, kScores>(mma.p, s, keep);
    }
    softmax.add(sums);
  }

 private:
  bool needs_maxima_ = true;
};

using RowMax = If<Config::kGuessPeaks != 0, LazyRowMax, EagerRowMax>;

}  // namespace fj
