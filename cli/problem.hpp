#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <vector>

#include "flashjit/plan.hpp"
#include "host_tensor.hpp"
#include "problem_flags.hpp"

namespace flashjit::cli {

/// What the flags and the input file describe, on the host.
struct Problem {
  /// Reads the files and checks that all agrees. Random tensors wait for `complete`.
  explicit Problem(const ProblemFlags& flags);

  /// Draws the random data, and refuses to go on without an input or a scalar.
  void complete();
  /// The part of `complete` that gives a variant with a block size its lists, if it has none.
  void complete_lists();
  /// Types and shapes, by their names in an output file: `out`, `lse`, and `d` before each name.
  /// The cache that an append changes is not among them.
  [[nodiscard]] Tensors results() const;
  /// The operands that a call changes in place.
  [[nodiscard]] std::vector<std::string> appended() const;
  /// One line, such as "bf16, head size 128, batch 1, 8/2 heads, 1024 x 1024".
  [[nodiscard]] std::string summary() const;

  Variant variant;
  Shape shape;  ///< with its defaults filled in
  PlanOptions options;
  Tensors operands;  ///< q, k, v, dout, sinks and the like, by their names in the arguments
  Tensors inputs;    ///< of the expressions
  std::vector<ScalarBinding> scalars;
  std::vector<std::string> unused;     ///< the input file's other tensors
  Rotary rotary;                       ///< without its tables
  std::optional<std::int64_t> listed;  ///< blocks in each random list
  std::uint64_t seed = 0;
};

/// A problem's tensors, wherever they lie.
struct Views {
  std::map<std::string, Tensor> operands{}, inputs{}, results{};

  [[nodiscard]] ForwardArguments forward(const Problem& problem) const;
  [[nodiscard]] BackwardArguments backward(const Problem& problem) const;
  [[nodiscard]] DecodeArguments decode(const Problem& problem) const;
};

std::map<std::string, Tensor> views_of(const Tensors& tensors);
std::vector<InputBinding> bindings_of(const std::map<std::string, Tensor>& tensors);

}  // namespace flashjit::cli
