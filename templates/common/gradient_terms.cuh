// Adds terms to the gradient of an input.
#pragma once

#include "common/fixed_point.cuh"
#include "ptx/warp.cuh"

namespace fj {

FJ_DEVICE void add_term(const InputGradient& gradient, i64 element, float term) {
  if (term == 0) return;
  if (Config::kExactSums) {
    add_fixed_point(gradient, element, term);
  } else {
    reduce_add(gradient.values + element, term);
  }
}

// Neighbouring terms often belong to one element, such as a bucket of a table. They are summed in a
// register until the element changes.
class GradientRun {
 public:
  FJ_DEVICE explicit GradientRun(const InputGradient& gradient) : gradient_(gradient) {}

  FJ_DEVICE void add(i64 element, float term) {
    if (term == 0) return;
    if (element != element_) {
      add_term(gradient_, element_, sum_);
      sum_ = 0;
    }
    element_ = element;
    sum_ += term;
  }

  // The whole warp calls, and its lanes join their last runs where they can.
  FJ_DEVICE void finish() {
    FJ_UNROLL
    for (int bit = 1; bit < kWarpThreads; bit *= 2) {
      const i64 element = shuffle_xor(element_, bit);
      const float sum = shuffle_xor(sum_, bit);
      if (element != element_ && sum != 0 && sum_ != 0) continue;
      element_ = sum_ == 0 ? element : element_;
      sum_ = (lane_index() & bit) == 0 ? sum_ + sum : 0;
    }
    add_term(gradient_, element_, sum_);
  }

 private:
  const InputGradient& gradient_;
  i64 element_ = 0;
  float sum_ = 0;
};

}  // namespace fj
