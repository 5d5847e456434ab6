#pragma once

#include "generator/analysis/analysis.hpp"

namespace flashjit::detail {

/// Sets `tiles.band` and `tiles.residual`, whose conjunction is exactly `mask`.
void split_mask(const Expr& mask, TileAnalysis& tiles);

}  // namespace flashjit::detail
