// The online softmax of a thread's two rows, and the forward pass's epilogue.
#pragma once

#include "common/merge.cuh"
#include "common/parameters.cuh"
#include "common/scores.cuh"

namespace fj {

// Turns products into scores and masks them. A plain positive scale is left for the softmax to fold
// into its exponent; any other has to come before the maximum.
FJ_DEVICE bool scale_is_deferred(float scale) { return !Variant::kHasScore && scale > 0; }

FJ_DEVICE void finish_scores(float (&scores)[kScores], const ScorePlaces& places, u32 flags,
                             float scale) {
  if (!scale_is_deferred(scale)) {
    FJ_UNROLL
    for (int i = 0; i < kScores; ++i) {
      scores[i] = Variant::score(places.at, scores[i] * scale, places.q(i), places.kv(i));
    }
  }
  if ((flags & Step::kPartial) != 0) places.visibility(flags).replace_hidden(scores, -infinity());
}

// What brings a score, as finish_scores leaves it, to a base-2 exponent.
FJ_DEVICE float exponent_factor(float scale) {
  return scale_is_deferred(scale) ? scale * kLog2E : kLog2E;
}

class Softmax {
 public:
  // What the output so far must be multiplied by.
  struct Rescale {
    bool needed;
    float factors[2];
  };

  // Replaces scores by unnormalised weights.
  FJ_DEVICE Rescale update(float (&scores)[kScores], float factor) {
    const float peaks[2] = {row_peak(scores, 0), row_peak(scores, 1)};
    Rescale rescale;
    // A stale maximum is exact too, as long as the weights stay far from overflow.
    rescale.needed =
        !Config::kLazyRescale ||
        any_lane(fmaxf(peaks[0] - top_[0], peaks[1] - top_[1]) * factor > kMaxExponent);
    FJ_UNROLL
    for (int half = 0; half < 2; ++half) {
      const float top = rescale.needed ? peaks[half] : top_[half];
      const float origin = top == -infinity() ? 0 : top;
      // Both products must round alike, or an unchanged maximum would not give exactly 1.
      const float base = exact_multiply(origin, factor);
      rescale.factors[half] = fast_exp2(Config::kExp2 ? exact_multiply(top_[half], factor) - base
                                                      : (top_[half] - origin) * factor);
      top_[half] = top;
      sum_[half] *= rescale.factors[half];
      FJ_UNROLL
      for (int place = 0; place < kScoresInRow; ++place) {
        float& x = scores[element_at(half, place)];
        x = fast_exp2(Config::kExp2 ? fmaf(x, factor, -base) : (x - origin) * factor);
        sum_[half] += x;
      }
    }
    return rescale;
  }

  // The row's log-sum-exp, and in weight_a what normalises its output.
  FJ_DEVICE Merged result(int half, float factor) const {
    const float sum = row_sum(sum_[half]);
    if (sum == 0) return {-infinity(), 0, 0};
    return {(exact_multiply(top_[half], factor) + fast_log2(sum)) * kLn2, fast_divide(1, sum), 0};
  }

 private:
  static constexpr float kMaxExponent = 8;

  FJ_DEVICE float row_peak(const float (&scores)[kScores], int half) const {
    float peak = top_[half];
    FJ_UNROLL
    for (int place = 0; place < kScoresInRow; ++place) {
      peak = fmaxf(peak, scores[element_at(half, place)]);
    }
    return row_max(peak);
  }

  float top_[2] = {-infinity(), -infinity()};
  float sum_[2] = {0, 0};  // of this lane's columns only
};

FJ_DEVICE void drop_weights(float (&weights)[kScores], const ScorePlaces& places,
                            const DropoutPattern pattern, const Dropout& dropout) {
  FJ_UNROLL
  for (int i = 0; i < kScores; ++i) {
    weights[i] = pattern.keeps(dropout, places.q(i), places.kv(i)) ? weights[i] : 0;
  }
}

// Normalises an item's rows, merges in the previous result and the sink, and stores them.
template <int N>
FJ_DEVICE void store_output(const ForwardParameters& p, const Destination& to, float (&out)[N],
                            const Softmax& softmax) {
  const Problem& problem = p.walk.problem;
  const bool continues = p.previous_out.data != nullptr;
  float lse[2];
  float own_weights[2];
  float previous_weights[2];
  FJ_UNROLL
  for (int half = 0; half < 2; ++half) {
    Merged row = softmax.result(half, exponent_factor(problem.scale));
    if (Config::kDropout) row.weight_a *= problem.dropout.keep_scale;
    if (continues && to.exists(half)) {
      const Merged both = merge(row.lse, *to.in<float>(p.previous_lse, half));
      row = {both.lse, row.weight_a * both.weight_a, both.weight_b};
    }
    if (Config::kSinks && p.sinks.data != nullptr) {
      const Merged all = merge(row.lse, read_number(p.sinks, to.head + problem.head_offset));
      row = {all.lse, row.weight_a * all.weight_a, row.weight_b * all.weight_a};
    }
    lse[half] = row.lse;
    own_weights[half] = row.weight_a;
    previous_weights[half] = row.weight_b;
  }
  scale_rows(out, own_weights);
  if (continues) {
    for_each_pair<Config::kValueDim>(p.previous_out, to, 0, [&](const float* pair, int i) {
      const Floats2 previous = *reinterpret_cast<const Floats2*>(pair);
      out[i] += previous.at[0] * previous_weights[half_of(i)];
      out[i + 1] += previous.at[1] * previous_weights[half_of(i)];
    });
    sync_warp();  // the previous result may lie where this one goes
  }
  store_rows<Config::kValueDim>(p.out, to, out, false);
  FJ_UNROLL
  for (int half = 0; half < 2; ++half) {
    if (p.lse.data != nullptr && to.exists(half) && first_column() == 0) {
      *to.in<float>(p.lse, half) = lse[half];
    }
  }
}

}  // namespace fj
