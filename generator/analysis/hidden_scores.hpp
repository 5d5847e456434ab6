#pragma once

#include "generator/analysis/analysis.hpp"

namespace flashjit::detail {

/// For a GPU's kernels. If the mask is a band, and the score function can be minus infinity
/// whatever the product is, the residual becomes the test for that, with `only_skips`.
Analysis with_hidden_scores(Analysis analysis);

}  // namespace flashjit::detail
