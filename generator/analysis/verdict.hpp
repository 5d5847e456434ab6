#pragma once

#include <array>
#include <cstddef>

#include "generator/analysis/analysis.hpp"

namespace flashjit::detail {

/// Each summary costs a pass over its axis and registers in the warp that classifies tiles.
constexpr std::size_t kMaxSummaries = 16;
/// A scan of a larger box of indices gives the storage type's whole range, or NaN for reals.
constexpr int kMaxScanElements = 1024;

/// Derives `maybe_visible`, `all_visible` and `summaries` from `tiles.residual`.
void derive_verdicts(TileAnalysis& tiles);

/// "Maybe visible" and "all visible" for a whole mask, reading no input, batch index or head.
std::array<Expr, 2> conservative_verdicts(const Expr& mask, bool scalars_known);

}  // namespace flashjit::detail
