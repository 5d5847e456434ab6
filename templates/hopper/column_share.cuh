// What the backward kernels have in common whose two consumers hold the same 64 rows, and each half
// of a gradient's columns. One computes S and the other dP, and they exchange those.
#pragma once

#include "common/score_gradient.cuh"
#include "hopper/tile.cuh"

namespace fj {

FJ_DEVICE void sync_consumers() { named_sync_unaligned(1, 2 * kGroupThreads); }

// A consumer's half. If the number of atoms is odd, both compute the last.
template <int Width>
class ColumnShare {
 public:
  static constexpr int kOwnAtoms = Width / kAtomColumns / 2;
  static constexpr bool kHasOdd = Width / kAtomColumns % 2 != 0;

  FJ_DEVICE explicit ColumnShare(int group) : group_(group) {}

  // Starts adding left x right. `right` may lack the odd atom.
  template <class TileType>
  FJ_DEVICE void add(const auto& left, const TileType& right) {
    issue(own_, left, DownRows(right, group_ * kOwnAtoms), true);
    if constexpr (TileType::kAtoms > 2 * kOwnAtoms) {
      issue(odd_, left, DownRows(right, 2 * kOwnAtoms), true);
    }
  }
  // These two stand round a step's additions.
  FJ_DEVICE void begin(auto&... operands) {
    pin_all(operands...);
    wgmma_fence();
  }
  FJ_DEVICE void await(auto&... operands) {
    wgmma_wait<0>();
    pin_all(operands...);
  }

  FJ_DEVICE void store(const Rows& tensor, Destination to, float factor, bool add) {
    to.from_column = group_ * kOwnAtoms * kAtomColumns;
    store_gradient<kOwnAtoms * kAtomColumns>(tensor, to, own_, factor, add);
    if constexpr (kHasOdd) {
      to.from_column = Width - kAtomColumns;
      if (group_ == 0) store_gradient<kAtomColumns>(tensor, to, odd_, factor, add);
    }
  }

 private:
  FJ_DEVICE void pin_all(auto&... operands) {
    pin(own_);
    if (kHasOdd) pin(odd_);
    (pin(operands), ...);
  }

  const int group_;
  float own_[kOwnAtoms * accumulators(kAtomColumns)] = {};
  float odd_[accumulators(kAtomColumns)] = {};
};

// With V inside K, one sum takes both dS' Q and P' dO, so they must lack the same factor. P gets a
// power of two near the scale's inverse, which rounds nothing and leaves dS its range.
struct CommonFactor {
  float of_weights, of_ds, of_results;

  FJ_DEVICE explicit CommonFactor(const Problem& problem) {
    constexpr u32 kExponent = 0x7f800000;
    const float size = fminf(fmaxf(fabsf(problem.scale), 0x1p-14F), 1);
    const float unit = float_from_bits(bits_of(size) & kExponent);
    of_weights = float_from_bits(2 * bits_of(1.0F) - bits_of(unit));
    of_results = unit * value_gradient_factor(problem);
    of_ds = problem.scale * of_weights *
            (Config::kDropout ? fast_divide(1, problem.dropout.keep_scale) : 1);
  }
};

FJ_DEVICE void to_operand(u32 (&operand)[kScores / 2], float (&values)[kScores], float factor) {
  scale_rows(values, {factor, factor});
  to_operand(operand, values);
}

}  // namespace fj
