#pragma once

#include <vector>

#include "generator/analysis/analysis.hpp"
#include "generator/expr/node.hpp"
#include "templates/common/problem.cuh"

namespace flashjit::detail {

/// Whether a mask's residual tells batch entries apart, or heads. If not, they share a plane of its
/// table.
class Distinction {
 public:
  Distinction(const Analysis& analysis, Variable variable);

  /// It does so whatever its inputs are.
  [[nodiscard]] bool is_certain() const { return is_certain_; }
  /// An input's axis that has one entry, or repeats it, tells nothing apart.
  [[nodiscard]] bool holds_for(const fj::InputView* inputs) const;

 private:
  struct IndexedAxis {
    int input, axis;
  };
  bool is_certain_ = false;
  std::vector<IndexedAxis> axes_;
};

/// The limits of the band that hold on a whole plane.
Band band_of_planes(const Analysis& analysis);

}  // namespace flashjit::detail
