#pragma once

#include "generator/analysis/analysis.hpp"

namespace flashjit::detail {

/// Differentiates the score function by `score` and by each load of `analysis.gradient_inputs`.
/// Refuses if one of them is read, but only through steps that have no derivative.
Derivative differentiate(const Analysis& analysis);

}  // namespace flashjit::detail
