#pragma once

#include <vector>

#include "flashjit/plan.hpp"
#include "host_tensor.hpp"
#include "problem_flags.hpp"

namespace flashjit::cli {

/// The flags come first, then the variant file; the input file's tensors give the defaults.
Variant variant_from(const ProblemFlags& flags, const Tensors& file);
std::vector<ScalarBinding> scalars_from(const ProblemFlags& flags, const Variant& variant);
PlanOptions options_from(const ProblemFlags& flags, const Tensors& inputs);

}  // namespace flashjit::cli
