#pragma once

#include <span>
#include <vector>

#include "flashjit/tune.hpp"

namespace flashjit::detail {

/// Whether two configurations' results differ by no more than their rounding explains. They are
/// compared in short runs, so that one wrong row cannot hide among many right ones.
bool alike(std::span<const double> expected, std::span<const double> actual, double tolerance);

/// One call, made with any plan of its pass.
class Trial {
 public:
  /// Refuses results that are not contiguous, or that depend on what they held before.
  Trial(const Engine& engine, const Variant& variant, const TunedCall& call);

  /// Runs `plan`, and keeps a sample of each result to judge others by.
  void expect(const Plan& plan);
  [[nodiscard]] bool agrees(const Plan& plan);
  /// Of one launch among `repeats`.
  [[nodiscard]] double seconds(const Plan& plan, int repeats);

 private:
  struct Result {
    Tensor tensor;
    double tolerance;
    std::vector<double> expected{};
  };

  void add_result(std::string_view name, const Tensor& tensor, double tolerance);
  void make_room(const Plan& plan);
  void launch(const Plan& plan) const;
  void run_afresh(const Plan& plan);
  [[nodiscard]] std::vector<double> sample(const Tensor& tensor) const;

  const Engine& engine_;
  const TunedCall& call_;
  std::vector<Result> results_;
  Buffer workspace_;
};

}  // namespace flashjit::detail
