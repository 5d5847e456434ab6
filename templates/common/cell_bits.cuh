// A thread's bits of the mask's table in one step.
#pragma once

#include "common/fragment.cuh"
#include "common/mask_table.cuh"
#include "common/step.cuh"

namespace fj {

// For `Columns` columns of its rows. `find` and `fetch` only start loads, so the products can run
// between them and `of_row`.
template <int Columns>
class CellBits {
 public:
  FJ_DEVICE void find(const MaskTable& table, const Step& step, int tile_row, int warp_column) {
    const int skipped = kTileColumns % kCellSize == 0 ? 0 : step.skipped_sixteens * 16;
    const u32 row =
        (kTileRows % kCellSize == 0 ? 0 : step.row_tile * kTileRows % kCellSize) + tile_row;
    const u32 column = skipped + warp_column;
    const int row_stride = Config::kKeysOuter ? 1 : table.kv_cells;
    const int column_stride = Config::kKeysOuter ? table.kv_cells : 1;
    const u32* cells = table.cells + (step.cell + row / kCellSize * row_stride);
    FJ_UNROLL
    for (int i = 0; i < kCells; ++i) {
      const int cell = column / kCellSize + i;
      const bool exists =
          tile_row < step.stored_rows && cell * kCellSize - skipped < step.columns.loaded;
      entries_[i] = exists ? load_read_only(cells + cell * column_stride) : kEmptyCell;
    }
    first_piece_ = row % kCellSize * Layout::kLanesInRow + lane_index() % Layout::kLanesInRow;
    shift_ = Columns % kCellSize == 0 && kTileColumns % kCellSize == 0
                 ? 0
                 : column % kCellSize / Layout::kLanesInRow;
  }

  FJ_DEVICE void fetch(const MaskTable& table) {
    const u64* bits = (Config::kKeysOuter ? table.by_keys : table.by_queries).bits;
    FJ_UNROLL
    for (int i = 0; i < kCells; ++i) {
      const auto* piece =
          reinterpret_cast<const CellPiece*>(bits + i64{entries_[i]} * kCellSize) + first_piece_;
      FJ_UNROLL
      for (int r = 0; r < Layout::kRows; ++r) {
        pieces_[r][i] = load_read_only(piece + Layout::row_at(r) * Layout::kLanesInRow);
      }
    }
  }

  // In place of those two.
  template <class Bits>
  FJ_DEVICE void set(const PerRow<Bits>& rows) {
    shift_ = 0;
    FJ_UNROLL
    for (int i = 0; i < Layout::kRows * kCells; ++i) {
      const int first = i % kCells * kPlacesInCell;
      pieces_[i / kCells][i % kCells] =
          first < 8 * sizeof(Bits) ? CellPiece(rows[i / kCells] >> first) : 0;
    }
  }

  // By place. The bits beyond the last mean nothing.
  FJ_DEVICE u64 of_row(int r) const {
    u64 bits = pieces_[r][0] >> shift_;
    FJ_UNROLL
    for (int i = 1; i < kCells; ++i) {
      bits |= u64{pieces_[r][i] << (kPlacesInCell - shift_)} << (i - 1) * kPlacesInCell;
    }
    return bits;
  }

 private:
  static constexpr int kCells = cells_spanned(Columns);

  u32 entries_[kCells];
  u32 pieces_[Layout::kRows][kCells];
  u32 first_piece_;
  u32 shift_;
};

}  // namespace fj
