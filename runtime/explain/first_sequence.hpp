#pragma once

#include "flashjit/explanation.hpp"
#include "generator/analysis/interpreter.hpp"

namespace flashjit::detail {

/// Head 0 of the call's first sequence as a problem of its own, with its boundaries and lists
/// checked. It has no lists if the call gives none.
fj::Problem first_problem(const Variant& variant, const Shape& shape, const ExplainedCall& call);

/// The one sequence of such a problem.
Sequence sequence_of(const fj::Problem& problem);

}  // namespace flashjit::detail
