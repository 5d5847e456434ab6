#pragma once

#include "generator/analysis/analysis.hpp"

namespace flashjit::detail {

/// Which batch entries and heads can share what is found out about a mask's residual.
struct MaskPlanes {
  explicit MaskPlanes(const Analysis& analysis);

  bool per_batch;  ///< packed sequences have cells of their own anyway
  bool per_head;
  Band band;  ///< the limits that hold on a whole plane
};

}  // namespace flashjit::detail
