#pragma once

#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "flashjit/check.hpp"
#include "flashjit/engine.hpp"
#include "problem.hpp"

namespace flashjit::cli {

/// A plan, and what it took to make.
struct TimedPlan {
  Plan plan;
  double seconds = 0;
  CacheStatistics kernels;  ///< of this plan alone
};
TimedPlan timed_plan(const Engine& engine, const Problem& problem);

/// What the mask leaves to do.
struct Work {
  double pairs = 0;  ///< of a query and a key, over all heads
  double cache_bytes =
      0;  ///< in decoding: of K and V, for the most keys that a KV head's queries see
};

/// A completed problem on a device, ready to launch. A cache's lengths and indices are checked.
class Runner {
 public:
  Runner(const Engine& engine, const Problem& problem, const Plan& plan);

  /// Decodes, if the problem does.
  void forward() const;
  void backward() const { plan_.backward(backward_, workspace_); }
  [[nodiscard]] const ForwardArguments& forward_arguments() const { return forward_; }
  [[nodiscard]] const BackwardArguments& backward_arguments() const { return backward_; }
  [[nodiscard]] const DecodeArguments& decode_arguments() const { return decode_; }
  [[nodiscard]] Tensors download() const;
  [[nodiscard]] std::size_t workspace_bytes() const { return workspace_.bytes(); }

  /// Overwrites the results. Empty if counting takes a kernel which cannot be had, as under
  /// FLASHJIT_NO_COMPILE.
  [[nodiscard]] std::optional<Work> count_work() const;

 private:
  std::map<std::string, Tensor> place(const Tensors& tensors,
                                      std::map<std::string, Buffer>& buffers);

  const Engine& engine_;
  const Problem& problem_;
  Plan plan_;
  std::map<std::string, Buffer> operand_buffers_, input_buffers_;
  Tensors results_;  // types and shapes
  std::map<std::string, Buffer> result_buffers_;
  ForwardArguments forward_;
  BackwardArguments backward_;
  DecodeArguments decode_;
  Buffer workspace_;
};

/// Judges what Runner::download gave by the float64 reference.
std::vector<check::Comparison> compare(const Problem& problem, const Tensors& results, int threads);

/// The median seconds that the device needs for `launch`, from about `budget` seconds of trials.
/// A launch that takes longer than that is made once.
double device_seconds(const Engine& engine, const std::function<void()>& launch, double budget);
/// The seconds that the host needs to put `launch` on a GPU's stream.
double host_seconds(const Engine& engine, const std::function<void()>& launch);

}  // namespace flashjit::cli
