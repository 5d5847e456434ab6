// The backward pass between its matrix products: from S = Q K' and dP = dO V' to the weights P and
// the gradient dS, and on to the gradients of the score function's inputs. All three backward
// kernels share it, in either orientation. dS still lacks the scale, which dQ and dK get at the
// end.
#pragma once

#include "common/exponent.cuh"
#include "common/input_gradients.cuh"
#include "common/merge.cuh"
#include "common/parameters.cuh"

namespace fj {

// The log-sum-exp as the weights' exponent takes it. Rows that saw no key get plus infinity, so
// that their weights are 0.
FJ_DEVICE float weight_origin(float lse) {
  return lse == -infinity() ? infinity() : origin_of(lse);
}

// Of a thread's queries. Making them only starts the loads, which `settle` then waits for.
class RowStatistics {
 public:
  RowStatistics() = default;
  FJ_DEVICE RowStatistics(const BackwardParameters& p, const Step& step, const ThreadRows& rows) {
    const Destination from = rows.in(step.batch_entry, step.head, step.rows.row, step.rows.loaded);
    FJ_UNROLL
    for (int r = 0; r < Layout::kRows; ++r) {
      origins_[r] = from.exists(r) ? from.number(p.lse.rounded, r) : -infinity();
      deltas_[r] = from.exists(r) ? from.number(p.delta, r) : 0;
    }
    FJ_UNROLL
    for (int i = 0; i < kAgreeingRows / kWarpThreads; ++i) {
      // No wait depends on the answer where keys are gathered.
      if (Config::kGathersKeys) {
        others_[i] = origins_[i];
        continue;
      }
      const int row =
          rows.positions[0] / kAgreeingRows * kAgreeingRows + i * kWarpThreads + lane_index();
      others_[i] = row < step.rows.loaded ? *row_of<float>(p.lse.rounded, step.batch_entry,
                                                           step.rows.row + row, step.head)
                                          : 0;
    }
  }

  FJ_DEVICE void settle() {
    FJ_UNROLL
    for (float& origin : origins_.at) origin = weight_origin(origin);
    has_large_ = any_lane(is_large(others_[0]) | is_large(others_[1]));
  }

  FJ_DEVICE bool has_large() const { return has_large_; }
  FJ_DEVICE void fetch_deltas() {}
  FJ_DEVICE float origin(int i) const { return origins_[Layout::row_of(i)]; }
  FJ_DEVICE float delta(int i) const { return deltas_[Layout::row_of(i)]; }

 private:
  // The warps of a warpgroup must come to the same waits, so each looks at all of its rows.
  static constexpr int kAgreeingRows = 64;

  float others_[kAgreeingRows / kWarpThreads];
  bool has_large_;
  PerRow<float> origins_;
  PerRow<float> deltas_;
};

// Whether the weights are found without dP. A derivative may need the score again, and there are no
// registers to keep it beside the weight.
constexpr bool kWeightsFirst = Variant::kWeightsFirst;

// `Statistics` gives origin(i) and delta(i) for the query of element i, after fetch_deltas().
// has_large() is true for the whole warp if any of those origins is large.
template <class Statistics>
class ScoreGradient {
 public:
  FJ_DEVICE ScoreGradient(const BackwardParameters& p, const Bindings& bindings, const Step& step,
                          const ThreadRows& rows, const Statistics& statistics)
      : p_(p),
        step_(step),
        rows_(rows),
        places_(p.walk, step, bindings, rows),
        statistics_(statistics),
        has_large_(statistics.has_large()) {}

  // Comes first, before S takes its registers. A mask that needs few does not hold S up.
  FJ_DEVICE void find_mask() {
    if (Variant::kBulkyMask) places_.find_mask();
  }

  // Comes next. `await` waits for the products in `s`; most steps need not, and can issue dP's
  // with the exponentials between them.
  template <class Await>
  FJ_DEVICE void shift_large_rows(float (&s)[kScores], Await await) {
    if (!Variant::kBulkyMask) places_.find_mask();
    kWeightsFirst ? score_parts_.fetch(places_) : slope_parts_.fetch(places_);
    places_.fetch_mask();
    survivors_ = places_.survivors(p_.walk.problem.dropout);
    if (!Config::kFoldsScale || !has_large_) return;
    await();
    factor_ = kLog2E;
    for_each_lse([&](int i, LogSumExp lse) {
      s[i] = exact_multiply(s[i], scale());
      if (is_large(lse.rounded)) s[i] = exact_add(s[i], -lse.rounded) - lse.residual;
    });
  }

  // The part that can run while dP is still being computed.
  FJ_DEVICE void begin(float (&s)[kScores]) {
    if (kWeightsFirst) {
      if (!Config::kFoldsScale) apply_score_function(s, places_, score_parts_, scale());
      FJ_UNROLL
      for (int i = 0; i < kScores; ++i)
        s[i] = unnormalised_weight(s[i], factor_, statistics_.origin(i));
      slope_parts_.fetch(places_);
      take_out_residuals(s);
    }
    statistics_.fetch_deltas();
    if (!places_.is_partial()) return;
    if (kWeightsFirst) {
      places_.hide(s, 0);
    } else {
      visible_ = places_.visibility();
    }
  }

  // In place of those three, for a thread that is handed what another's `begin` left in `s`.
  FJ_DEVICE void resume() {
    slope_parts_.fetch(places_);
    survivors_ = places_.survivors(p_.walk.problem.dropout);
    statistics_.fetch_deltas();
    if (kWeightsFirst || !places_.is_partial()) return;
    places_.find_mask();
    places_.fetch_mask();
    visible_ = places_.visibility();
  }

  // In place of `finish`, for a thread that needs only P.
  FJ_DEVICE void finish_weights(float (&s)[kScores]) {
    float unused[kScores] = {};
    finish(s, unused);
  }

  // Leaves P in `s`, without dropout's rescaling, and dS in `dp`.
  FJ_DEVICE GradientTerms finish(float (&s)[kScores], float (&dp)[kScores]) {
    constexpr bool kSums = kGradientLoads > 0;
    FJ_UNROLL
    for (int i = 0; i < kScores; ++i) {
      if (Config::kDropout) dp[i] = survivors_[i] ? dp[i] * p_.walk.problem.dropout.keep_scale : 0;
      if (kWeightsFirst) dp[i] = s[i] * (dp[i] - statistics_.delta(i));
    }
    // The terms need the residuals' share in dP - delta already, so that rare step subtracts here.
    const bool is_centred = !kWeightsFirst && kSums && has_large_;
    if (is_centred) {
      FJ_UNROLL
      for (int i = 0; i < kScores; ++i) dp[i] -= statistics_.delta(i);
      take_out_residuals(dp);
    }
    GradientTerms terms;
    const auto differentiate = [&](int i, float product, const auto& values) {
      return Variant::differentiate(places_.context(i), product, scale(), places_.q(i),
                                    places_.kv(i), values);
    };
    if constexpr (!kWeightsFirst) {
      slope_parts_.for_each(places_, s, differentiate, [&](int i, const auto& score) {
        // Computed apart from the choice, which would otherwise become a branch.
        const float unmasked = unnormalised_weight(score.value, 1, statistics_.origin(i));
        const float weight = visible_[i] ? unmasked : 0;
        const float by_new_score = weight * (dp[i] - (is_centred ? 0 : statistics_.delta(i)));
        if (kSums) terms.add(i, s[i], by_new_score, score);
        // Where the weight is 0 the slope need not be finite.
        dp[i] = by_new_score * (!Variant::kUnitSlope && by_new_score == 0 ? 0 : score.by_score);
        s[i] = weight;
      });
      kSums ? take_out_residuals(s) : take_out_residuals(s, dp);
    } else if constexpr (kSums) {
      slope_parts_.for_each(places_, s, differentiate,
                            [&](int i, const auto& score) { terms.add(i, 0, dp[i], score); });
    }
    if (Config::kDropout) survivors_.replace_hidden(s, 0);
    return terms;
  }

 private:
  FJ_DEVICE float scale() const { return p_.walk.problem.scale; }

  // From what is proportional to weights that were taken relative to the rounded log-sum-exps.
  template <class... Arrays>
  FJ_DEVICE void take_out_residuals(Arrays&... arrays) const {
    if (Config::kFoldsScale || !has_large_) return;
    for_each_lse([&](int i, LogSumExp lse) {
      const float share = fast_exp2(-lse.residual * kLog2E);
      ((arrays[i] *= share), ...);
    });
  }

  // Calls visit(i, the log-sum-exp of element i's query). Few steps need them whole, so they come
  // from global memory: where the queries are the columns, one through each lane.
  template <class Visit>
  FJ_DEVICE void for_each_lse(Visit visit) const {
    const auto load = [&](int query, int head = 0) {
      if (Config::kGathersQueries) {
        const int number = query / kHeadsOfQuery;
        return query % kHeadsOfQuery < gathered_heads(step_, number).loaded
                   ? LogSumExp::load(p_.lse, step_.batch_entry, step_.head + query % kHeadsOfQuery,
                                     gathered_row(step_, number))
                   : LogSumExp{};
      }
      const TileSide& side = step_.q();
      return query < side.loaded
                 ? LogSumExp::load(p_.lse, step_.batch_entry, side.row + query, step_.head + head)
                 : LogSumExp{};
    };
    if constexpr (Config::kKeysOuter) {
      const int lane = opaque(thread_index()) % kWarpThreads;  // or addresses would be hoisted
      LogSumExp own;
      FJ_UNROLL
      for (int place = 0; place < kScoresInRow; ++place) {
        const int column = Layout::column_at(place);
        if (column % kWarpThreads == 0) own = load(rows_.warp_column + column + lane);
        const int owner = column % kWarpThreads + Layout::first_column(lane);
        const LogSumExp lse{shuffle(own.rounded, owner), shuffle(own.residual, owner)};
        FJ_UNROLL
        for (int row = 0; row < Layout::kRows; ++row) visit(Layout::element_at(row, place), lse);
      }
    } else {
      const auto rows =
          for_rows([&](int row) { return load(rows_.positions[row], rows_.heads[row]); });
      FJ_UNROLL
      for (int i = 0; i < kScores; ++i) visit(i, rows[Layout::row_of(i)]);
    }
  }

  const BackwardParameters& p_;
  const Step& step_;
  const ThreadRows rows_;
  ScorePlaces places_;
  Statistics statistics_;
  const bool has_large_;
  float factor_ = scale() * kLog2E;  // from `s` to a base-2 exponent
  Visibility visible_;
  Visibility survivors_;  // of dropout
  ScoreParts<Variant::ScoreValues> score_parts_;
  ScoreParts<Variant::SlopeValues> slope_parts_;
};

FJ_DEVICE float value_gradient_factor(const Problem& problem) {
  return Config::kDropout ? problem.dropout.keep_scale : 1;
}

// The `count` counters that say which tile of keys may next add to the dQ of a step's queries.
FJ_DEVICE int* dq_semaphores_of(const BackwardParameters& p, const Step& step, int count) {
  const i64 batch_head = step.batch_entry * p.walk.problem.heads + step.head;
  return p.dq_semaphores + (batch_head * p.walk.order.q_slots.value() + step.column_slot) * count;
}

}  // namespace fj
