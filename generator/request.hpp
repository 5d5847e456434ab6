#pragma once

#include "flashjit/plan.hpp"
#include "generator/analysis/analysis.hpp"

/// The checks of what a plan is asked to be, which `emit` shares with Engine::plan.
namespace flashjit::detail {

/// Checks `shape` and fills in its defaults. Every extent of the result is at least 1.
Shape complete_shape(const Shape& shape);

/// Checks `options`, and analyses `variant` for the passes and gradients that they ask for.
Analysis analyse_for_plan(const Variant& variant, const PlanOptions& options);

}  // namespace flashjit::detail
