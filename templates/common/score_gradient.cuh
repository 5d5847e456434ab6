// The backward pass between its matrix products: from S = Q K' and dP = dO V' to the weights P and
// the gradient dS, and on to the gradients of the score function's inputs. All three backward
// kernels share it, in either orientation. dS still lacks the scale, which dQ and dK get at the
// end.
#pragma once

#include "common/limbs.cuh"
#include "common/scores.cuh"

namespace fj {

// The log-sum-exp as the weights' exponent takes it. Rows that saw no key, and rows that do not
// exist, get plus infinity, so that their weights are 0.
FJ_DEVICE float weight_origin(float lse) {
  return lse == -infinity() ? infinity() : Config::kExp2 ? lse * kLog2E : lse;
}

// Neighbouring scores often read the same element of an input (a slope, a bucket of a table), so
// their terms are summed in a register until the element changes.
class GradientRun {
 public:
  FJ_DEVICE void add(const InputGradient& gradient, i64 element, float term) {
    if (element != element_) flush(gradient);
    element_ = element;
    sum_ += term;
  }

  // The whole warp calls.
  FJ_DEVICE void finish(const InputGradient& gradient) {
    if (!any_lane(element_ != shuffle(element_, 0))) {
      FJ_UNROLL
      for (int bit = 1; bit < kWarpThreads; bit *= 2) sum_ += shuffle_xor(sum_, bit);
      if (lane_index() != 0) sum_ = 0;
    }
    flush(gradient);
  }

 private:
  FJ_DEVICE void flush(const InputGradient& gradient) {
    if (sum_ == 0) return;
    if (Config::kDeterministic) {
      add_to_limbs(gradient, element_, sum_);
    } else {
      reduce_add(gradient.values + element_, sum_);
    }
    sum_ = 0;
  }

  i64 element_ = 0;
  float sum_ = 0;
};

// `Statistics` gives origin(i) and delta(i) for the query of element i.
template <class Statistics>
class ScoreGradient {
 public:
  FJ_DEVICE ScoreGradient(const BackwardParameters& p, const Bindings& bindings, const Step& step,
                          int tile_row, const Statistics& statistics)
      : p_(p),
        step_(step),
        flags_(step.flags),
        places_(step, bindings, tile_row),
        statistics_(statistics) {}

  // The part that can run while dP is still being computed.
  FJ_DEVICE void begin(float (&s)[kScores]) {
    if (kWeightsFirst) {
      FJ_UNROLL
      for (int i = 0; i < kScores; ++i) {
        s[i] = Variant::kHasScore
                   ? weight(Variant::score(places_.at, s[i] * scale(), places_.q(i), places_.kv(i)),
                            1, i)
                   : weight(s[i], scale(), i);
      }
    }
    if ((flags_ & Step::kPartial) != 0) {
      visible_ = places_.visibility(flags_);
      if (kWeightsFirst) visible_.replace_hidden(s, 0);
    }
  }

  // Leaves P in `s`, without dropout's rescaling, and dS in `dp`.
  FJ_DEVICE void finish(float (&s)[kScores], float (&dp)[kScores]) const {
    const Dropout& dropout = p_.walk.problem.dropout;
    const DropoutPattern pattern = step_.dropout;
    GradientRun runs[kLoads > 0 ? kLoads : 1];
    Differential<Variant::kNumLoads> slopes{};
    FJ_UNROLL
    for (int i = 0; i < kScores; ++i) {
      const int q = places_.q(i);
      const int kv = places_.kv(i);
      if (!kWeightsFirst) {
        slopes = Variant::differentiate(places_.at, s[i] * scale(), q, kv);
        s[i] = visible_[i] ? weight(slopes.value, 1, i) : 0;
      }
      const bool kept = !Config::kDropout || pattern.keeps(dropout, q, kv);
      if (Config::kDropout) dp[i] = kept ? dp[i] * dropout.keep_scale : 0;
      dp[i] = s[i] * (dp[i] - statistics_.delta(i));
      if (!kWeightsFirst) {
        // Where the weight is 0 the derivatives need not be finite.
        FJ_UNROLL
        for (int n = 0; n < kLoads; ++n) {
          const auto& load = slopes.loads[n];
          runs[n].add(p_.dinputs[load.input], load.element, s[i] == 0 ? 0 : dp[i] * load.factor);
        }
        dp[i] = s[i] == 0 ? 0 : dp[i] * slopes.by_score;
      }
      s[i] = kept ? s[i] : 0;
    }
    FJ_UNROLL
    for (int n = 0; n < kLoads; ++n) runs[n].finish(p_.dinputs[slopes.loads[n].input]);
  }

 private:
  // Of the split form's two kernels, the one that holds the keys gives the inputs' gradients.
  static constexpr int kLoads = Config::kKeysOuter ? Variant::kNumLoads : 0;
  // A derivative needs the score again, and there are no registers to keep it beside the weight.
  static constexpr bool kWeightsFirst = Variant::kUnitSlope && kLoads == 0;

  FJ_DEVICE float scale() const { return p_.walk.problem.scale; }

  // Of the score x * factor.
  FJ_DEVICE float weight(float x, float factor, int i) const {
    const float origin = statistics_.origin(i);
    return fast_exp2(Config::kExp2 ? fmaf(x, factor * kLog2E, -origin)
                                   : fmaf(x, factor, -origin) * kLog2E);
  }

  const BackwardParameters& p_;
  const Step& step_;
  const u32 flags_;
  const ScorePlaces places_;
  const Statistics& statistics_;
  Visibility visible_;
};

template <int Width, int N>
FJ_DEVICE void store_gradient(const Rows& tensor, const Destination& to, float (&values)[N],
                              float factor, bool add) {
  scale_rows(values, {factor, factor});
  store_rows<Width>(tensor, to, values, add);
}

}  // namespace fj
