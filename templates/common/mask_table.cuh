// How the cells and bits of a MaskTable lie.
#pragma once

#include "common/summary.cuh"

namespace fj {

// A row's 64 bits are in the order of the fragment, so that each of its lanes reads one piece.
constexpr int kPlacesInCell = kCellSize / Layout::kLanesInRow;
using CellPiece = unsigned short;
static_assert(kPlacesInCell == 8 * sizeof(CellPiece));

FJ_DEVICE int column_of_bit(int bit) {
  return Layout::first_column(bit / kPlacesInCell) + Layout::column_at(bit % kPlacesInCell);
}

// By a run of so many rows, which starts at a multiple of that.
constexpr int cells_spanned(int rows) {
  const int alignment = least(rows & -rows, kCellSize);
  return (rows + 2 * kCellSize - alignment - 1) / kCellSize;
}

// The part of the table that serves one head of one sequence.
struct MaskPlane {
  const MaskTable& table;
  int number;

  FJ_DEVICE static MaskPlane of(const MaskTable& table, int batch_entry, int head) {
    return {table,
            least(batch_entry, table.entries - 1) * table.heads + least(head, table.heads - 1)};
  }

  FJ_DEVICE int cell(int q, int kv) const {
    return (number * table.q_cells + q) * table.kv_cells + kv;
  }
  // The groups of one held cell.
  FJ_DEVICE unsigned char* groups(bool holds_keys, int cell) const {
    const int held = holds_keys ? table.kv_cells : table.q_cells;
    const int walked = holds_keys ? table.q_cells : table.kv_cells;
    return (holds_keys ? table.by_keys : table.by_queries).groups +
           (number * held + cell) * groups_in(walked);
  }
};

}  // namespace fj
