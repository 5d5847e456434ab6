#pragma once

#include "runtime/distributed/schedule/assignment.hpp"

/// The items of a block that the mask does not cut are equally long, so a GPU works through them in
/// waves, and the last one costs as much however few it has.
namespace flashjit::distributed::detail {

/// The keys of a backward item, in the usual kernels.
inline constexpr int kTile = 128;

/// The most keys, up to `keys`, whose backward items fill whole waves but for less than a tile's.
int keys_in_whole_waves(const Dimensions& size, const Block& block, int keys);

/// For backward: where a rank's keys go on in its next round, moves the cut to the end of a wave.
void cut_at_waves(const Problem& problem, Assignment& assignment);

}  // namespace flashjit::distributed::detail
