// The online softmax of a thread's two rows.
#pragma once

#include "common/merge.cuh"
#include "common/scores.cuh"

namespace fj {

// A plain positive scale is left for the softmax to fold into its exponent; any other has to come
// before the maximum.
FJ_DEVICE bool scale_is_deferred(float scale) { return !Variant::kHasScore && scale > 0; }

// Turns products into scores, and masks them. False if this lane is left with none.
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
  const Visibility visible = places.visibility(flags);
  visible.replace_hidden(scores, -infinity());
  return (visible.rows[0] | visible.rows[1]) != 0;
}

// 2^x to 1 part in 10000, without the special-function unit. The ends of the range give exactly 0
// and infinity.
FJ_DEVICE float polynomial_exp2(float x) {
  // Adding this rounds x to a whole number, and leaves that in the low bits as a biased exponent.
  constexpr float kShifter = 0x1.8p23F + 127;
  x = clamp_number(x, -127, 128);
  const float shifted = exact_add(x, kShifter);
  const float rest = exact_add(x, -exact_add(shifted, -kShifter));
  const float power = float_from_bits(bits_of(shifted) << 23);
  return power * fmaf(fmaf(fmaf(0.0550089F, rest, 0.2422110F), rest, 0.6932829F), rest, 1);
}

// Weights are taken relative to an anchor, which is a row's maximum at some earlier step. That is
// as exact as the running maximum, as long as no weight comes near overflow, and saves rescaling.
class Softmax {
 public:
  struct Pair {
    float at[2];

    FJ_DEVICE Pair operator*(const Pair& other) const {
      return {{at[0] * other.at[0], at[1] * other.at[1]}};
    }
  };

  FJ_DEVICE explicit Softmax(float scale) : unit_(scale_is_deferred(scale) ? scale : 1) {}

  // fp8 has too little range for one anchor to serve a whole row. So each step's weights come from
  // a softmax of their own, which puts the step's peak at 2^kLift, and then count by `share_of`.
  FJ_DEVICE Softmax(float scale, const Pair& peaks) : Softmax(scale) {
    FJ_UNROLL
    for (int half = 0; half < 2; ++half) {
      anchors_[half] = peaks.at[half];
      const float origin = Config::kExp2 ? fmaf(peaks.at[half], factor(), -kLift) : peaks.at[half];
      origins_[half] = fmaxf(origin, kLeastFloat);
    }
  }
  FJ_DEVICE Pair share_of(const Softmax& step) const {
    Pair shares;
    FJ_UNROLL
    for (int half = 0; half < 2; ++half) {
      shares.at[half] =
          fast_exp2(Config::kExp2 ? step.origins_[half] - origins_[half]
                                  : fmaf(step.anchors_[half] - origins_[half], factor(), -kLift));
    }
    return shares;
  }

  FJ_DEVICE static Pair peaks(const float (&scores)[kScores]) {
    float chains[4] = {scores[0], scores[1], scores[2], scores[3]};
    FJ_UNROLL
    for (int i = 4; i < kScores; ++i) chains[i % 4] = fmaxf(chains[i % 4], scores[i]);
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
      anchors_[half] = fmaxf(old, peaks.at[half]);
      const float anchor = anchors_[half] == -infinity() ? 0 : anchors_[half];
      origins_[half] = Config::kExp2 ? exact_multiply(anchor, factor()) : anchor;
      // Both products must round alike, or an unchanged anchor would not give exactly 1.
      shrink.at[half] = fast_exp2(Config::kExp2 ? exact_multiply(old, factor()) - origins_[half]
                                                : (old - anchor) * factor());
      sums_[half] *= shrink.at[half];
    }
    return shrink;
  }

  // Gives the unnormalised weights for which `keep(i)` holds, and returns the sums of all of them.
  // Of every 16, `Polynomials` leave the special-function unit alone.
  template <FloatType Type = Config::kWeightType, int Polynomials = 0, int N, class Keep>
  FJ_DEVICE Pair weigh(u32 (&weights)[N * bytes_of(Type) / 4], const float (&scores)[N],
                       Keep keep) const {
    constexpr bool kFp8 = bytes_of(Type) == 1;
    const auto weight = [&](int i) {
      const float power = exponent(scores[i], half_of(i), kFp8);
      return i * Polynomials % 16 < Polynomials ? polynomial_exp2(power) : fast_exp2(power);
    };
    Pair sums;
    FJ_UNROLL
    for (int i = 0; i < N; i += 2) {
      float a = weight(i);
      float b = weight(i + 1);
      sums.at[half_of(i)] = i < 4 ? a + b : sums.at[half_of(i)] + (a + b);
      a = keep(i) ? a : 0;
      b = keep(i + 1) ? b : 0;
      if constexpr (kFp8) {
        // A word holds a row's pairs from two neighbouring groups of 8 columns.
        u32& word = weights[i / 8 * 2 + half_of(i)];
        word = i % 8 < 4 ? pack_fp8<Type>(a, b) : join_halves(word, pack_fp8<Type>(a, b));
      } else {
        set_pair<Type>(weights, i, a, b);
      }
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
    const float lse = origins_[half] * (Config::kExp2 ? kLn2 : unit_) + fast_log2(sum) * kLn2;
    return {lse, sum == 0 ? 0 : fast_divide(1, sum), 0};
  }

 private:
  static constexpr float kMaxExponent = 8;
  static constexpr float kMaxSum = Config::kWeightType == FloatType::fp16 ? 0x1p15F : 0x1p30F;
  static constexpr float kLift = 8;
  static constexpr float kLeastFloat = -0x1.fffffep127F;

  FJ_DEVICE float exponent(float score, int half, bool is_lifted) const {
    if (Config::kExp2) return fmaf(score, factor(), -origins_[half]);
    const float distance = score - origins_[half];
    return is_lifted ? fmaf(distance, factor(), kLift) : distance * factor();
  }

  // From a score to a base-2 exponent.
  FJ_DEVICE float factor() const { return unit_ * kLog2E; }

  float unit_;  // the scale, unless the scores have it already
  float anchors_[2] = {-infinity(), -infinity()};
  float origins_[2] = {0, 0};  // what `exponent` subtracts
  float sums_[2] = {0, 0};     // of this lane's columns only
};

}  // namespace fj
