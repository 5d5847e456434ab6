#pragma once

#include "flashjit/plan.hpp"
#include "host_tensor.hpp"
#include "problem_flags.hpp"

namespace flashjit::cli {

/// q, k, v and what goes with them, and the shape that they make.
struct Operands {
  Shape shape;
  Tensors tensors;  ///< those to be drawn at random are not allocated
};

/// Takes out of `file` what it uses. Without q, k and v there, the flags give the shape.
Operands operands_from(const ProblemFlags& flags, const Variant& variant, Tensors& file);

/// The shape of a tensor with one vector for each query and head, and of the log-sum-exp.
Extents query_extents(Layout layout, const Shape& shape, std::int64_t width);
Extents lse_extents(Layout layout, const Shape& shape);

}  // namespace flashjit::cli
