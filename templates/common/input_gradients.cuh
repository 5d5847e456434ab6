// Sums the gradients of the score function's inputs. A warp first adds up the terms that share an
// element by their place, so that few atomics are left.
#pragma once

#include "common/score_parts.cuh"
#include "common/separable_gradient.cuh"
#include "common/tile_gradient.cuh"

namespace fj {

// The split form's two kernels share them: the one that holds the queries may take the tiles.
constexpr int kGradientLoads = Variant::kNumLoads;

constexpr Place kRowPlace = Config::kKeysOuter ? Place::key : Place::query;
constexpr Place kColumnPlace = Config::kKeysOuter ? Place::query : Place::key;

// A thread's terms of one step. Each `Load` has its kIndex, its kInput of the type kType, its
// kPlace, and element(at, product, scale, q, kv); a separable one also what `separate` needs.
struct GradientTerms {
  float sums[greatest(kGradientLoads, 1)][kScores];  // each load uses as many as its place has
  float products[kScores];                           // for an index that reads the score

  FJ_DEVICE GradientTerms() {
    FJ_UNROLL
    for (int i = 0; i < kGradientLoads * kScores; ++i)
      sums[i / kScores][i % kScores] = -0.0F;  // adds nothing
  }

  FJ_DEVICE void add(int i, float product, float by_new_score,
                     const Differential<kGradientLoads>& score) {
    products[i] = product;
    Variant::for_each_load([&]<class Load>(Load) {
      // Where the weight is 0 the factor need not be finite.
      const bool is_void = !Load::kHasFiniteFactor && by_new_score == 0;
      float& sum = sums[Load::kIndex][slot_of(Load::kPlace, i)];
      sum += by_new_score * (is_void ? 0 : score.by_loads[Load::kIndex]);
    });
  }

 private:
  static constexpr int slot_of(Place place, int i) {
    if (place == Place::uniform || place == kRowPlace) return Layout::row_of(i);
    if (place == kColumnPlace) return Layout::place_of(i);
    return place == Place::diagonal ? diagonal_slot(Layout::row_of(i), Layout::place_of(i)) : i;
  }
};

// A thread's sums for the uniform reads, from step to step: all blocks would add to the same few
// elements, and wait for each other.
struct CarriedSums {
  float at[greatest(kGradientLoads, 1)] = {};
};

// Adds them to the gradients. That is best done while the step's last products run.
class InputGradients {
 public:
  FJ_DEVICE InputGradients(const BackwardParameters& p, const Bindings& bindings, const Step& step,
                           const ThreadRows& rows, const GradientTerms& terms)
      : p_(p), places_(p.walk, step, bindings, rows), terms_(terms) {}

  // The whole warp calls.
  FJ_DEVICE void deliver(CarriedSums& carried, bool ends_head) const {
    Variant::for_each_load([&]<class Load>(Load) {
      if constexpr (Load::kPlace == Place::uniform) {
        float& sum = carried.at[Load::kIndex];
        sum += terms_.sums[Load::kIndex][0] + terms_.sums[Load::kIndex][1];
        if (ends_head) deliver_uniform<Load>(sum);
      } else if constexpr (Load::kPlace == kRowPlace) {
        deliver_rows<Load>();
      } else if constexpr (Load::kPlace == kColumnPlace) {
        deliver_columns<Load>();
      } else if constexpr (Load::kPlace == Place::diagonal) {
        deliver_diagonals<Load>();
      } else if constexpr (Load::kPlace == Place::tile) {
        deliver_tile<Load>();
      } else if constexpr (Load::kPlace == Place::separable) {
        if (!deliver_separable<Load>()) deliver_one_by_one<Load>();
      } else {
        deliver_one_by_one<Load>();
      }
    });
  }

 private:
  template <class Load>
  FJ_DEVICE i64 element_at(int q, int kv, float product = 0, int i = 0) const {
    return Load::element(places_.context(i), product, p_.walk.problem.scale, q, kv);
  }

  template <class Load>
  FJ_DEVICE void deliver_uniform(float& sum) const {
    FJ_UNROLL
    for (int bit = 1; bit < kWarpThreads; bit *= 2) sum += shuffle_xor(sum, bit);
    if (lane_index() == 0) add_term(p_.dinputs[Load::kInput], element_at<Load>(0, 0), sum);
    sum = 0;
  }

  template <class Load>
  FJ_DEVICE void deliver_rows() const {
    const float* sums = terms_.sums[Load::kIndex];
    // Even lanes take the first row, and odd ones the second.
    const int row = lane_index() % 2;
    float sum = (row == 0 ? sums[0] : sums[1]) + shuffle_xor(row == 0 ? sums[1] : sums[0], 1);
    sum += shuffle_xor(sum, 2);
    const bool has_sum = lane_index() % Layout::kLanesInRow < 2;
    const int position =
        places_.warp_row() + lane_index() / Layout::kLanesInRow + Layout::row_at(row);
    add_term(p_.dinputs[Load::kInput], element_at<Load>(position, position), has_sum ? sum : 0);
  }

  template <class Load>
  FJ_DEVICE void deliver_columns() const {
    ColumnSums<kScoresInRow>::run(terms_.sums[Load::kIndex], [&](u32 place, float sum) {
      const int query = places_.warp_column() + Layout::first_column() + Layout::column_at(place);
      add_term(p_.dinputs[Load::kInput], element_at<Load>(query, places_.warp_row()), sum);
    });
  }

  template <class Load>
  FJ_DEVICE void deliver_diagonals() const {
    GradientRun run(p_.dinputs[Load::kInput]);
    sum_diagonals<kScoresInRow>(terms_.sums[Load::kIndex], [&](int diagonal, float sum) {
      const DiagonalPair pair(places_, diagonal);
      run.add(element_at<Load>(pair.q, pair.kv), sum);
    });
    run.finish();
  }

  template <class Load>
  FJ_DEVICE void deliver_tile() const {
    const InputGradient& gradient = p_.dinputs[Load::kInput];
    const TileGradient tile(places_, terms_.sums[Load::kIndex],
                            [&](int q, int kv) { return element_at<Load>(q, kv); });
    if (gradient.is_stored) {
      tile.template store_in<Load::kType>(gradient.values);
    } else if constexpr (Config::kExactSums) {
      deliver_one_by_one<Load>();
    } else {
      tile.add_to(gradient.values);
    }
  }

  // False if it leaves the terms to the loop.
  template <class Load>
  FJ_DEVICE bool deliver_separable() const {
    const SeparableGradient gradient(
        p_.dinputs[Load::kInput], terms_.sums[Load::kIndex],
        separate<Load>(places_, [&](int q, int kv) { return element_at<Load>(q, kv); }));
    return gradient.deliver();
  }

  // A real loop, through local memory: unrolled, it leaves no registers for the products.
  template <class Load>
  FJ_DEVICE void deliver_one_by_one() const {
    constexpr bool kMayReadScore = Load::kPlace == Place::scattered;
    LocalScores terms;
    LocalScores products;
    FJ_UNROLL
    for (int i = 0; i < kScores; ++i) {
      terms[i] = terms_.sums[Load::kIndex][i];
      if (kMayReadScore) products[i] = terms_.products[i];
    }
    GradientRun run(p_.dinputs[Load::kInput]);
    FJ_NO_UNROLL
    for (u32 n = 0; n < kScores; ++n) {
      const int i = Layout::element_at(n / kScoresInRow, n % kScoresInRow);
      run.add(element_at<Load>(places_.q(i), places_.kv(i), kMayReadScore ? products[i] : 0, i),
              terms[i]);
    }
    run.finish();
  }

  const BackwardParameters& p_;
  const ScorePlaces places_;
  const GradientTerms& terms_;
};

}  // namespace fj
