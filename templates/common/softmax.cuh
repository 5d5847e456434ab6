// The online softmax of a thread's two rows.
#pragma once

#include "common/merge.cuh"
#include "common/scores.cuh"

namespace fj {

// A plain positive scale is left for the softmax to fold into its exponent; any other has to come
// before the maximum.
FJ_DEVICE bool scale_is_deferred(float scale) { return !Variant::kHasScore && scale > 0; }

// Turns products into scores, and masks them. False only if this lane is left with none.
template <bool MayTakeShortcut = false>
FJ_DEVICE bool finish_scores(float (&scores)[kScores], const ScorePlaces& places, u32 flags,
                             float scale) {
  const bool is_partial = (flags & Step::kPartial) != 0;
  if (!Variant::kHasScore && !(is_partial | !scale_is_deferred(scale))) return true;
  if (!scale_is_deferred(scale)) {
    float results[kScores];
    for_each_score(scores, [&](int i, float product) {
      results[i] = Variant::score(places.context(i), product * scale, places.q(i), places.kv(i));
    });
    FJ_UNROLL
    for (int i = 0; i < kScores; ++i) scores[i] = results[i];
  }
  if (!is_partial) return true;
  if (kOnlyEndCuts && MayTakeShortcut) {
    places.replace_beyond_end(scores, -infinity());
    return true;
  }
  const Visibility visible = places.visibility(flags);
  visible.replace_hidden(scores, -infinity());
  return visible.any();
}

// Weights are taken relative to an anchor, which is a row's maximum at some earlier step. That is
// as exact as the running maximum, as long as no weight comes near overflow, and saves rescaling.
class Softmax {
 public:
  struct Pair {
    float at[2];
  };

  FJ_DEVICE explicit Softmax(float scale) : unit_(scale_is_deferred(scale) ? scale : 1) {}

  FJ_DEVICE Softmax(float scale, const Pair& peaks) : Softmax(scale) {
    raise_anchor(0, peaks);
    raise_anchor(1, peaks);
  }

  // Among the first `Count` scores.
  template <int Count = kScores>
  FJ_DEVICE static Pair peaks(const float (&scores)[kScores]) {
    float chains[4] = {scores[0], scores[1], scores[2], scores[3]};
    FJ_UNROLL
    for (int i = 4; i < Count; ++i) chains[i % 4] = fmaxf(chains[i % 4], scores[i]);
    return {{row_max(fmaxf(chains[0], chains[1])), row_max(fmaxf(chains[2], chains[3]))}};
  }

  // This and the other questions have one answer for the whole warp.
  FJ_DEVICE bool is_outgrown_by(const Pair& peaks) const {
    return any_lane(fmaxf(peaks.at[0] - anchors_[0], peaks.at[1] - anchors_[1]) * factor() >
                    kMaxExponent);
  }
  FJ_DEVICE bool lacks_anchor() const {
    return any_lane(fminf(anchors_[0], anchors_[1]) == -infinity());
  }
  // For weights that were computed without a look at the peaks.
  FJ_DEVICE static bool overflows(const Pair& sums) {
    return any_lane(fmaxf(sums.at[0], sums.at[1]) > kMaxSum);
  }

  // Returns what the output so far must be multiplied by.
  FJ_DEVICE Pair raise_anchors(const Pair& peaks) {
    Pair shrink;
    FJ_UNROLL
    for (int half = 0; half < 2; ++half) {
      const float old = anchors_[half];
      raise_anchor(half, peaks);
      // Both products must round alike, or an unchanged anchor would not give exactly 1.
      shrink.at[half] = fast_exp2(Config::kExp2 ? exact_multiply(old, factor()) - origins_[half]
                                                : (old - origins_[half]) * factor());
      sums_[half] *= shrink.at[half];
    }
    return shrink;
  }

  // Gives the unnormalised weights for which `keep(i)` holds, and returns the sums of all of them.
  template <int N, class Keep>
  FJ_DEVICE Pair weigh(u32 (&weights)[N * bytes_of(Config::kWeightType) / 4],
                       const float (&scores)[N], Keep keep) const {
    return weigh_part<0, N>(weights, scores, keep, {});
  }

  // The same for scores [From, To), going on from the `sums` of those before.
  template <int From, int To, class Keep>
  FJ_DEVICE Pair weigh_part(u32* weights, const float* scores, Keep keep, Pair sums) const {
    FJ_UNROLL
    for (int i = From; i < To; i += 2) {
      const float a = weight(scores[i], half_of(i));
      const float b = weight(scores[i + 1], half_of(i));
      sums.at[half_of(i)] = i < 4 ? a + b : sums.at[half_of(i)] + (a + b);
      set_pair<Config::kWeightType>(weights, i, keep(i) ? a : 0, keep(i + 1) ? b : 0);
    }
    return sums;
  }

  FJ_DEVICE void add(const Pair& sums) {
    sums_[0] += sums.at[0];
    sums_[1] += sums.at[1];
  }

  // The row's log-sum-exp, and in weight_a what normalises its output.
  FJ_DEVICE Merged result(int half) const {
    const float sum = row_sum(sums_[half]);
    // Spelled out, or the compiler's choice of what to fuse would differ between configurations.
    const float lse =
        fmaf(origins_[half], Config::kExp2 ? kLn2 : unit_, exact_multiply(fast_log2(sum), kLn2));
    return {lse, sum == 0 ? 0 : fast_divide(1, sum), 0};
  }

 private:
  static constexpr float kMaxExponent = 8;
  static constexpr float kMaxSum = Config::kWeightType == FloatType::fp16 ? 0x1p15F : 0x1p30F;

  FJ_DEVICE void raise_anchor(int half, const Pair& peaks) {
    anchors_[half] = fmaxf(anchors_[half], peaks.at[half]);
    const float anchor = anchors_[half] == -infinity() ? 0 : anchors_[half];
    origins_[half] = Config::kExp2 ? exact_multiply(anchor, factor()) : anchor;
  }

  FJ_DEVICE float weight(float score, int half) const {
    return fast_exp2(Config::kExp2 ? fmaf(score, factor(), -origins_[half])
                                   : (score - origins_[half]) * factor());
  }

  // From a score to a base-2 exponent.
  FJ_DEVICE float factor() const { return unit_ * kLog2E; }

  float unit_;  // the scale, unless the scores have it already
  float anchors_[2] = {-infinity(), -infinity()};
  float origins_[2] = {0, 0};  // what `weight` subtracts
  float sums_[2] = {0, 0};     // of this lane's columns only
};

}  // namespace fj
