#pragma once

#include <array>
#include <cstdint>
#include <span>
#include <string>
#include <vector>

#include "runtime/reference/evaluator.hpp"
#include "runtime/reference/problem.hpp"
#include "runtime/reference/products.hpp"

namespace flashjit::detail::reference {

/// One query's softmax, with a number for each key that it sees.
struct Softmax {
  std::span<const double> scores, weights;
  std::span<const double> kept;  ///< dropout's factors
  double sink_weight = 0;
  double lse = 0;
};

/// Follows the exact computation, and finds the variance that each result gets from the roundings
/// that no flash kernel avoids, taken as independent and to first order:
///  - sums, scores and the log-sum-exp in fp32;
///  - P and dS in the output type, for the products that follow;
///  - delta from the output as it is stored.
/// A result's own last rounding is left out. The variance is NaN where first order does not hold.
class Noise {
 public:
  /// Adds to those of dsinks and of the inputs' gradients in `variances` itself.
  Noise(const Problem& problem, double scale, Results& variances);

  /// The matrices must outlive the task.
  void start(std::int64_t head, Matrix<double>& q, Matrix<double>& k, Matrix<double>& v,
             Matrix<double>& dout);
  /// `row` has its q.k, and `score` has just been evaluated for it. Gives the variance of its lse.
  double forward(const Row& row, const Softmax& softmax, Evaluator& score);
  /// Follows `forward` for a row that has keys. The variance of its greatest score.
  [[nodiscard]] double of_max_score() const;
  /// Follows `forward`, while `row` has its dout.v.
  void backward(const Row& row, Evaluator& score, double dlse);
  /// Ends the rows since the last call, which `out` has by now.
  void accumulate(Matrix<double>& out);

  Sums<float> sums;  ///< the variances of the task's results

 private:
  /// A multiple of dS: its variance is `own` plus `by_delta` times that of the row's delta.
  struct Term {
    double own, by_delta;
    double* target = nullptr;
  };
  /// What waits for the row's output.
  struct Pending {
    double delta_variance = 0;
    std::vector<Term> dq, dk, others;
    std::vector<double> dv;
  };

  [[nodiscard]] double rounding(double x) const;
  [[nodiscard]] double delta_variance(std::size_t slot, Matrix<double>& out);

  const Problem& problem_;
  const double scale_;
  const DType type_;
  Results& variances_;

  std::int64_t head_ = 0;
  Matrix<double>* dout_ = nullptr;
  Matrix<float> q2_, k2_, v2_, dout2_;                            // each element squared
  std::vector<double> q_norms_, k_norms_, v_norms_, dout_norms_;  // squared

  std::size_t count_ = 0;  // of the rows since `accumulate`
  std::array<Row, kRowsTogether> rows_;
  std::array<Pending, kRowsTogether> pending_;

  // Of the latest row. A name that starts with `of` is a variance.
  Softmax softmax_{};
  std::vector<double> of_scores_;
  std::vector<double> of_weights_;  // relative
  double of_lse_ = 0;
};

/// By how much an element of this result exceeds its standard deviation if the errors of all its
/// terms have one sign. Infinite if a score's error can cross a jump of the score function.
double worst_case_factor(const Problem& problem, const std::string& result);

/// Adds what summing in fp32 costs each result in proportion to its own size.
void add_summation_noise(const Problem& problem, const Results& exact, Results& variances);

}  // namespace flashjit::detail::reference
