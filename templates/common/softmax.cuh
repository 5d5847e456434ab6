// The online softmax of a thread's two rows.
#pragma once

#include "common/exponent.cuh"
#include "common/merge.cuh"
#include "common/scores.cuh"

namespace fj {

// A plain positive scale is left for the softmax to fold into its exponent; any other has to come
// before the maximum.
FJ_DEVICE bool scale_is_deferred(float scale) { return Config::kFoldsScale && scale > 0; }

// Turns products into scores, and masks them. False only if this lane is left with none.
template <bool MayTakeShortcut = false>
FJ_DEVICE bool finish_scores(float (&scores)[kScores], const ScorePlaces& places, u32 flags,
                             float scale) {
  const bool is_partial = (flags & Step::kPartial) != 0;
  if (Config::kFoldsScale && !(is_partial | !scale_is_deferred(scale))) return true;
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

// Weights are taken relative to a stale maximum, that of some earlier step, which saves rescaling.
// Only a weight of 1 loses nothing when it is rounded for P V, and the error of one that dominates
// its row would show. So the maximum is updated before any weight passes kMaxWeight.
class Softmax {
 public:
  struct Pair {
    float at[2];
  };

  FJ_DEVICE explicit Softmax(float scale) : unit_(scale_is_deferred(scale) ? scale : 1) {}

  FJ_DEVICE Softmax(float scale, const Pair& maxima) : Softmax(scale) {
    raise(0, maxima);
    raise(1, maxima);
  }

  FJ_DEVICE static Pair maxima_of(const float (&scores)[kScores]) {
    float chains[4] = {scores[0], scores[1], scores[2], scores[3]};
    FJ_UNROLL
    for (int i = 4; i < kScores; ++i) chains[i % 4] = fmaxf(chains[i % 4], scores[i]);
    return {{row_max(fmaxf(chains[0], chains[1])), row_max(fmaxf(chains[2], chains[3]))}};
  }

  // This and the other questions have one answer for the whole warp.
  FJ_DEVICE bool must_update(const Pair& maxima) const {
    const float growth = fmaxf(maxima.at[0] - max_[0], maxima.at[1] - max_[1]);
    return any_lane((growth * factor() > kMaxExponent) | is_shifted(0) | is_shifted(1));
  }
  // Whether the next weights cannot be found without their step's maxima.
  FJ_DEVICE bool needs_maxima() const {
    return any_lane((fminf(max_[0], max_[1]) == -infinity()) | is_shifted(0) | is_shifted(1));
  }
  // For weights that were found without them. True whenever `must_update` would have been.
  template <int N>
  FJ_DEVICE static bool may_be_too_large(const u32 (&weights)[N], const Pair& sums) {
    // The sums rule most steps out, and only they count the weights that were dropped.
    if (!any_lane(fmaxf(sums.at[0], sums.at[1]) > kMaxWeight - 1)) return false;
    if (Config::kDropout) return true;
    u32 most = weights[0];  // positive floats are ordered as their bits
    FJ_UNROLL
    for (int i = 1; i < N; ++i) most = max_of_halves(most, weights[i]);
    constexpr u32 kLimit = Config::kWeightType == FloatType::fp16
                               ? (15 + kMaxExponent) << 10
                               : (127 + kMaxExponent) << 7;  // kMaxWeight's bits
    return any_lane((most >= kLimit << 16) | (most << 16 >= kLimit << 16));
  }

  // Returns what the output so far must be multiplied by.
  FJ_DEVICE Pair update(const Pair& maxima) {
    Pair shrink;
    FJ_UNROLL
    for (int half = 0; half < 2; ++half) {
      const float old = exact_multiply(max_[half], unit_);
      raise(half, maxima);
      shrink.at[half] = fast_exp2(exact_add(old, -scaled_max(half)) * kLog2E);
      sums_[half] *= shrink.at[half];
    }
    return shrink;
  }

  // Must follow `update` and the constructor. The folded exponent would round a large maximum by
  // too much, so such a row's scores are scaled and have it subtracted beforehand.
  FJ_DEVICE void shift_large_rows(float (&scores)[kScores]) const {
    if (!Config::kFoldsScale || !any_lane(is_shifted(0) | is_shifted(1))) return;
    const float inverse = fast_divide(1, unit_);
    FJ_UNROLL
    for (int i = 0; i < kScores; ++i) {
      const float below = exact_add(exact_multiply(scores[i], unit_), -scaled_max(half_of(i)));
      if (is_shifted(half_of(i))) scores[i] = below * inverse;
    }
  }

  // Gives the unnormalised weights of scores [From, To) for which `keep(i)` holds. Returns the sums
  // of all of them, going on from the `sums` of those before.
  template <int From, int To, class Keep>
  FJ_DEVICE Pair weigh(u32* weights, const float* scores, Keep keep, Pair sums = {}) const {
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
    return {LogSumExp::of(scaled_max(half), sum), sum == 0 ? 0 : fast_divide(1, sum), 0};
  }

 private:
  // Up to 2^6, the errors stay near those of a maximum that is never stale. Any lower, and normal
  // scores would often pass it.
  static constexpr int kMaxExponent = 6;
  static constexpr float kMaxWeight = 1 << kMaxExponent;

  FJ_DEVICE void raise(int half, const Pair& maxima) {
    max_[half] = fmaxf(max_[half], maxima.at[half]);
    origins_[half] = origin_of(scaled_max(half));
  }

  FJ_DEVICE float scaled_max(int half) const {
    return max_[half] == -infinity() ? 0 : exact_multiply(max_[half], unit_);
  }
  FJ_DEVICE bool is_shifted(int half) const {
    return Config::kFoldsScale && is_large_origin(origins_[half]);
  }

  FJ_DEVICE float weight(float score, int half) const {
    return unnormalised_weight(score, factor(), origins_[half]);
  }

  // From a score to a base-2 exponent.
  FJ_DEVICE float factor() const { return unit_ * kLog2E; }

  float unit_;  // the scale, unless the scores have it already
  float max_[2] = {-infinity(), -infinity()};
  float origins_[2] = {0, 0};
  float sums_[2] = {0, 0};  // of this lane's columns only
};

}  // namespace fj
