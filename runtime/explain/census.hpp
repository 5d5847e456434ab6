#pragma once

#include <string>

#include "runtime/explain/walk.hpp"

namespace flashjit::detail {

/// Walks all rows, on all cores, and draws them. With a reason in `uncounted`, by bounds alone.
TileExplanation take_census(const Tiling& tiling, const std::string& uncounted);

}  // namespace flashjit::detail
