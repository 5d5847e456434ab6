#pragma once

#include <array>
#include <cstdint>

#include "flashjit/arguments.hpp"
#include "templates/common/problem.cuh"

/// Calls as the back ends get them: checked, and in one layout.
namespace flashjit::detail {

using Bindings = fj::BindingsFor<fj::kMaxInputs>;

struct ForwardCall {
  fj::Problem problem;
  Bindings bindings;
  fj::Rows q, k, v, out, lse;
  fj::Rows previous_out, previous_lse;
  fj::PerHead sinks;  ///< not given for a partial result
};

/// A contiguous gradient in its input's shape.
struct GradientView {
  float* data;
  std::int64_t num_elements;
};

struct BackwardCall {
  fj::Problem problem;
  Bindings bindings;
  fj::Rows q, k, v, out, lse, dout, dlse, dq, dk, dv;
  /// What Executable::row_delta gives. With it, `out` and `dlse` are not read.
  fj::Rows delta;
  fj::PerHead sinks, dsinks;
  std::array<GradientView, fj::kMaxInputs> dinputs;  ///< by place in Analysis::inputs
  Accumulate accumulate;
};

/// The extents of a row-wise operation. `width` is a multiple of 8.
struct RowExtents {
  int batch, rows, heads, width;
};

/// out, lse = the merge of two partial results and, if given, the sinks. `b` and `lse` may be
/// absent; `out` and `lse` may be `a`'s.
struct MergeCall {
  RowExtents extents;
  fj::Rows a_out, a_lse, b_out, b_lse, out, lse;
  fj::PerHead sinks;
  int head_offset;
};

/// target = source, or target += source, between any types and strides. An absent source is zero.
/// Here `width` may also be 1.
struct MoveCall {
  RowExtents extents;
  fj::Rows source, target;
  bool add;
};

/// delta = rowsum(out * dout) - dlse, in fp32. `dlse` may be absent.
struct DeltaCall {
  RowExtents extents;
  fj::Rows out, dout, dlse, delta;
};

}  // namespace flashjit::detail
