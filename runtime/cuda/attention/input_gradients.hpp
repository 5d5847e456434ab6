#pragma once

#include <cstddef>
#include <optional>
#include <vector>

#include "runtime/cuda/attention/rows.hpp"

namespace flashjit::detail {

/// Where a backward call sums the gradients of the score function's inputs.
class InputGradients {
 public:
  InputGradients(const Analysis& analysis, bool exact_sums);

  /// Whether the call clears less if no tile is skipped for its scores.
  [[nodiscard]] bool wants_all_tiles(const BackwardCall& call) const;
  /// Of workspace, which must start as zeros.
  [[nodiscard]] std::size_t sums_bytes(const BackwardCall& call) const;
  /// Fills in `targets`, and clears what the call does not add to.
  void begin(const Gpu& gpu, const BackwardCall& call, char* sums, fj::InputGradient* targets,
             Stream stream) const;
  void end(const RowKernels& rows, const BackwardCall& call, const fj::InputGradient* targets,
           Stream stream) const;

 private:
  struct Gradient {
    int input;
    fj::FloatType stored_type;
    /// If its only read is a tile's: the axis that each of these indexes plainly, or -1.
    struct Axes {
      int batch, head, q, kv;
    };
    std::optional<Axes> axes;
  };
  struct Bytes {
    std::size_t fixed_point, unrounded;
  };

  /// Whether each score has an element of its own, so that nothing needs summing.
  [[nodiscard]] static bool is_stored(const Gradient& gradient, const BackwardCall& call);
  /// Whether a stored gradient has no element that the kernel leaves out.
  [[nodiscard]] bool is_covered(const Gradient& gradient, const BackwardCall& call) const;
  [[nodiscard]] Bytes bytes_of(const Gradient& gradient, const BackwardCall& call) const;

  std::vector<Gradient> gradients_;
  bool exact_sums_;
  bool visits_all_;  ///< no mask or packing leaves a pair out
};

}  // namespace flashjit::detail
