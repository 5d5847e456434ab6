// The one operator that joins attention over two sets of keys. A sink is a set with no values.
#pragma once

#include "common/arithmetic.cuh"
#include "common/tensor.cuh"

namespace fj {

// Beside a large maximum, one float has no room for the logarithm of the sum. The residual is what
// rounding took away.
struct LogSumExp {
  float rounded = -infinity();
  float residual = 0;

  FJ_DEVICE static LogSumExp of(float max, float sum) {
    if (sum == 0) return {};
    // Spelled out, or the compiler's choice of what to fuse would differ between configurations.
    const float log_sum = exact_multiply(fast_log2(sum), kLn2);
    const float rounded = exact_add(max, log_sum);
    return {rounded, exact_add(exact_add(max, -rounded), log_sum)};
  }

  FJ_DEVICE static LogSumExp load(const LseRows& from, int batch, int row, int head) {
    return {*row_of<float>(from.rounded, batch, row, head),
            from.residual.data == nullptr ? 0 : *row_of<float>(from.residual, batch, row, head)};
  }
  FJ_DEVICE void store(const LseRows& to, int batch, int row, int head) const {
    if (to.rounded.data != nullptr) *row_of<float>(to.rounded, batch, row, head) = rounded;
    if (to.residual.data != nullptr) *row_of<float>(to.residual, batch, row, head) = residual;
  }

  // The sum of the weights, taken relative to `max`.
  FJ_DEVICE float sum_below(float max) const {
    return fast_exp2((exact_add(rounded, -max) + residual) * kLog2E);
  }
};

// out = weight_a * out_a + weight_b * out_b
struct Merged {
  LogSumExp lse;
  float weight_a;
  float weight_b;
};

FJ_DEVICE Merged merge(LogSumExp lse_a, LogSumExp lse_b) {
  // Without a branch, the merges of a thread's rows overlap.
  const bool is_empty = (lse_a.rounded == -infinity()) & (lse_b.rounded == -infinity());
  const float top = is_empty ? 0 : fmaxf(lse_a.rounded, lse_b.rounded);
  const float a = lse_a.sum_below(top);
  const float b = lse_b.sum_below(top);
  const float inverse = fast_divide(1, is_empty ? 1 : a + b);
  return {LogSumExp::of(top, a + b), a * inverse, b * inverse};
}

}  // namespace fj
