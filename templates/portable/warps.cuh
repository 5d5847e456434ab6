// How a block's warps share a step's scores: in groups of rows, and within those by columns.
#pragma once

#include "common/mma_store.cuh"
#include "common/scores.cuh"
#include "portable/product.cuh"

namespace fj {

constexpr int kRowGroups = Config::kRowGroups;
constexpr int kMTiles = kTileRows / 16 / kRowGroups;
// A warp's scores as the left operand of the next product.
using ScoreOperand = u32[kMTiles][kScores * bytes_of(Config::kWeightType) / 4];

// The first of this warp's rows and columns.
FJ_DEVICE u32 warp_row() { return warp_index() % kRowGroups * kMTiles * 16; }
FJ_DEVICE u32 score_group() { return warp_index() / kRowGroups % Config::kScoreGroups; }
FJ_DEVICE u32 warp_column() { return score_group() * kWarpColumns; }

FJ_DEVICE ThreadRows score_rows(int m_tile, int packed_heads = 1) {
  return ThreadRows(warp_row() + 16 * m_tile + lane_bits() / 4, packed_heads, warp_column());
}

}  // namespace fj
