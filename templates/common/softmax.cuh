// The online softmax of a thread's rows.
#pragma once

#include "common/exponent.cuh"
#include "common/merge.cuh"
#include "common/score_parts.cuh"

namespace fj {

// A step's scale. The scores' last factor is a plain scale, or a softcap's cap. If it is positive,
// it is left for the softmax to fold into its exponent; any other has to come before the maximum.
struct ScoreScale {
  static constexpr bool kMayDefer =
      Config::kFoldsScale || (Config::kFoldsExponent && Variant::kHasCap);
  float of_products;
  float last_factor;

  FJ_DEVICE ScoreScale(const Walk& walk, const Step& step, const Bindings& bindings)
      : of_products(Config::kDescaled ? step.scale : walk.problem.scale),
        last_factor(Config::kFoldsScale ? of_products : Variant::cap({bindings})) {}

  FJ_DEVICE bool is_deferred() const {
    // The exponent must have room for a cap, and for its reciprocal.
    return kMayDefer && (Config::kFoldsScale ? last_factor > 0
                                             : (last_factor > 0x1p-60F) & (last_factor < 0x1p60F));
  }
  // What the scores still lack.
  FJ_DEVICE float unit() const { return is_deferred() ? last_factor : 1; }
};

// A step's mask, score function and dropout in the forward pass. Making it starts all that needs
// no product.
class StepScores {
 public:
  FJ_DEVICE StepScores(const Walk& walk, const Step& step, const Bindings& bindings,
                       const ThreadRows& rows)
      : places_(walk, step, bindings, rows) {
    places_.find_mask();
    parts_.fetch(places_);
    places_.fetch_mask();
    survivors = places_.survivors(walk.problem.dropout);
  }

  FJ_DEVICE u32 flags() const { return places_.flags(); }

  // Turns products into scores, and masks them. `see` is called on the result, and perhaps earlier
  // too: the assembler can put its work between a score function's, but not across a branch.
  template <bool MayTakeShortcut = false>
  FJ_DEVICE void score_and_mask(float (&scores)[kScores], ScoreScale scale, auto see) {
    if (!Config::kFoldsScale) {
      apply_score_function(scores, places_, parts_, scale.of_products);
      see(scores);
    }
    const bool multiplies = (Config::kFoldsScale || Variant::kHasCap) && !scale.is_deferred();
    if (places_.is_partial() | multiplies) {
      if (multiplies) {
        FJ_UNROLL
        for (float& score : scores) score = exact_multiply(score, scale.last_factor);
      }
      if (places_.is_partial()) places_.hide<MayTakeShortcut>(scores, -infinity());
      if (!Config::kFoldsScale) see(scores);
    }
    if (Config::kFoldsScale) see(scores);
  }
  FJ_DEVICE void score_and_mask(float (&scores)[kScores], ScoreScale scale) {
    score_and_mask(scores, scale, [](const auto&) {});
  }

  Visibility survivors;  // of dropout

 private:
  ScorePlaces places_;
  ScoreParts<Variant::ScoreValues> parts_;
};

// Weights are taken relative to a stale maximum, that of some earlier step, which saves rescaling.
// Only a weight of 1 loses nothing when it is rounded for P V, and the error of one that dominates
// its row would show. So the maximum is updated before any weight passes kMaxWeight.
class Softmax {
 public:
  Softmax() = default;
  FJ_DEVICE explicit Softmax(ScoreScale scale) : unit_(scale.unit()) {}

  FJ_DEVICE Softmax(ScoreScale scale, const PerRow<float>& maxima) : Softmax(scale) {
    FJ_UNROLL
    for (int row = 0; row < Layout::kRows; ++row) raise(row, maxima);
  }

  FJ_DEVICE static PerRow<float> lane_maxima_of(const float (&scores)[kScores]) {
    float chains[Layout::kRows][2];
    FJ_UNROLL
    for (int i = 0; i < kScores; ++i) {
      float& chain = chains[Layout::row_of(i)][Layout::place_of(i) % 2];
      chain = Layout::place_of(i) < 2 ? scores[i] : fmaxf(chain, scores[i]);
    }
    return for_rows([&](int row) { return fmaxf(chains[row][0], chains[row][1]); });
  }
  FJ_DEVICE static PerRow<float> maxima_of(const PerRow<float>& of_lanes) {
    return for_rows([&](int row) { return row_max(of_lanes[row]); });
  }
  FJ_DEVICE static PerRow<float> maxima_of(const float (&scores)[kScores]) {
    return maxima_of(lane_maxima_of(scores));
  }

  // This and the other questions have one answer for the whole warp. The lanes' maxima will do.
  FJ_DEVICE bool must_update(const PerRow<float>& maxima) const {
    return any_row([&](int row) {
      return ((maxima[row] - max_[row]) * factor() > kMaxExponent) | is_shifted(row);
    });
  }
  // Whether the next weights cannot be found without their step's maxima.
  FJ_DEVICE bool needs_maxima() const {
    return any_row([&](int row) { return (max_[row] == -infinity()) | is_shifted(row); });
  }
  // For weights that were found without them. True whenever `must_update` would have been.
  template <int N>
  FJ_DEVICE static bool may_be_too_large(const u32 (&weights)[N], const PerRow<float>& sums) {
    // The sums rule most steps out, and only they count the weights that were dropped.
    float greatest_sum = sums[0];
    FJ_UNROLL
    for (int row = 1; row < Layout::kRows; ++row) greatest_sum = fmaxf(greatest_sum, sums[row]);
    if (!any_lane(greatest_sum > kMaxWeight - 1)) return false;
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
  FJ_DEVICE PerRow<float> update(const PerRow<float>& maxima) {
    PerRow<float> shrink;
    FJ_UNROLL
    for (int row = 0; row < Layout::kRows; ++row) {
      const float old = exact_multiply(max_[row], unit_);
      raise(row, maxima);
      shrink[row] = fast_exp2(exact_add(old, -scaled_max(row)) * kLog2E);
      sums_[row] *= shrink[row];
    }
    return shrink;
  }

  // Must follow `update` and the constructor. The folded exponent would round a large maximum by
  // too much, so such a row's scores are scaled and have it subtracted beforehand.
  FJ_DEVICE void shift_large_rows(float (&scores)[kScores]) const {
    if (!Config::kFoldsExponent || !any_row([&](int row) { return is_shifted(row); })) return;
    const float inverse = fast_divide(1, unit_);
    FJ_UNROLL
    for (int i = 0; i < kScores; ++i) {
      const float below =
          exact_add(exact_multiply(scores[i], unit_), -scaled_max(Layout::row_of(i)));
      if (is_shifted(Layout::row_of(i))) scores[i] = below * inverse;
    }
  }

  // Gives the unnormalised weights of scores [From, To) for which `keep(i)` holds. Returns the sums
  // of all of them, going on from the `sums` of those before.
  template <int From, int To, class Keep>
  FJ_DEVICE PerRow<float> weigh(u32* weights, const float* scores, Keep keep,
                                PerRow<float> sums = {}) const {
    FJ_UNROLL
    for (int i = From; i < To; i += 2) {
      const float a = weight(scores[i], Layout::row_of(i));
      const float b = weight(scores[i + 1], Layout::row_of(i));
      sums[Layout::row_of(i)] =
          Layout::place_of(i) == 0 ? a + b : sums[Layout::row_of(i)] + (a + b);
      set_pair<Config::kWeightType>(weights, i, keep(i) ? a : 0, keep(i + 1) ? b : 0);
    }
    return sums;
  }

  FJ_DEVICE void add(const PerRow<float>& sums) {
    FJ_UNROLL
    for (int row = 0; row < Layout::kRows; ++row) sums_[row] += sums[row];
  }

  // The row's log-sum-exp, and in weight_a what normalises its output.
  FJ_DEVICE Merged result(int row) const {
    const float sum = row_sum(sums_[row]);
    return {LogSumExp::of(scaled_max(row), sum), sum == 0 ? 0 : fast_divide(1, sum), 0};
  }

 private:
  // Up to 2^6, the errors stay near those of a maximum that is never stale. Any lower, and normal
  // scores would often pass it.
  static constexpr int kMaxExponent = 6;
  static constexpr float kMaxWeight = 1 << kMaxExponent;

  FJ_DEVICE void raise(int row, const PerRow<float>& maxima) {
    max_[row] = fmaxf(max_[row], maxima[row]);
    origins_[row] = origin_of(scaled_max(row));
  }

  FJ_DEVICE float scaled_max(int row) const {
    return max_[row] == -infinity() ? 0 : exact_multiply(max_[row], unit_);
  }
  FJ_DEVICE bool is_shifted(int row) const {
    return Config::kFoldsExponent && is_large_origin(origins_[row]);
  }

  FJ_DEVICE float weight(float score, int row) const {
    return unnormalised_weight(score, factor(), origins_[row]);
  }

  // From a score to a base-2 exponent.
  FJ_DEVICE float factor() const { return unit_ * kLog2E; }

  float unit_ = 1;  // see ScoreScale
  PerRow<float> max_ = for_rows([](int) { return -infinity(); });
  PerRow<float> origins_{};
  PerRow<float> sums_{};  // of this lane's columns only
};

}  // namespace fj
