#pragma once

#include "flashjit/plan.hpp"

namespace flashjit::detail {

/// The largest shape that gets the same kernels as `shape`, whose defaults are filled in. Kernels
/// are chosen for this one, so a caller whose lengths change needs only a plan for each class.
Shape shape_class(Shape shape);

}  // namespace flashjit::detail
