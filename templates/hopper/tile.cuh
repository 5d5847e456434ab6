// Tiles of 8- or 16-bit numbers in shared memory: how they get there, and the products on them.
#pragma once

#include "common/gathered_queries.cuh"
#include "common/mma_store.cuh"
#include "hopper/pipeline.cuh"
#include "ptx/tma.cuh"
#include "ptx/wgmma.cuh"

namespace fj {

constexpr int kAtomColumns = 64;  // of 16-bit numbers
constexpr int kAtomRowBytes = 128;
constexpr int kProductDepth = 16;  // likewise; it is 32 bytes for any type

// The registers that a thread needs for a result of 64 rows and this many columns.
constexpr int accumulators(int width) { return round_up(width, kProductDepth) / 2; }

// TMA moves whole boxes, but the rows after a sequence's last belong to another and may
// hold NaN, which a zero weight does not cancel. So a map's row axis is only one box long, and we
// slide the box off its end until just `count` rows are inside: the engine makes the rest zeros,
// and never touches them in memory. Two more axes move that window to any address, modulo 2^64.
template <FloatType Type>
FJ_DEVICE Coordinates box_at(const Rows& tensor, int box_rows, int batch, int head, int row,
                             int count) {
  const int outside = box_rows - count;
  const i64 units = offset_of(tensor, batch, row - outside, head) * bytes_of(Type) >> 4;
  static_assert(kMapUnitBytes == 1 << 4);
  constexpr int kMask = (1 << kMapOffsetBits) - 1;
  return {{0, outside, static_cast<int>(units & kMask),
           static_cast<int>(units >> kMapOffsetBits & kMask)}};
}

// The heads of one of a step's gathered queries.
template <FloatType Type>
FJ_DEVICE Coordinates box_of_query(const Rows& tensor, const Step& step, int query) {
  return box_at<Type>(tensor, kHeadsOfQuery, step.batch_entry, gathered_row(step, query), step.head,
                      gathered_heads(step, query).loaded);
}

// Swizzle atoms of [Height][128 bytes] in the 128-byte swizzle; the columns past `Width` are zeros.
template <int Height, int Width, FloatType Type = Config::kScoreType>
struct Tile {
  static constexpr FloatType kType = Type;
  static constexpr int kRows = Height;
  static constexpr int kRowBytes = Width * bytes_of(Type);
  static constexpr int kAtoms = round_up(kRowBytes, kAtomRowBytes) / kAtomRowBytes;
  static constexpr int kAtomBytes = kRows * kAtomRowBytes;

  char bytes[kAtoms * kAtomBytes];

  FJ_DEVICE u32 address(int row = 0, int atom = 0) const {
    return shared_address(bytes) + atom * kAtomBytes + row * kAtomRowBytes;
  }
  // Of a row's 16 bytes with this number.
  FJ_DEVICE u32 chunk_address(u32 row, u32 chunk) const {
    return address(row, chunk / 8) + (chunk ^ row) % 8 * 16;
  }

  // One thread calls.
  FJ_DEVICE void load(const TensorMap& map, const Rows& tensor, int batch, int head, TileSide rows,
                      Barrier& full) {
    full.arrive_expecting(sizeof(bytes));
    load_box(0, map, box_at<Type>(tensor, kRows, batch, head, rows.row, rows.loaded), full);
  }
  FJ_DEVICE void load_box(int to_row, const TensorMap& map, Coordinates box, Barrier& full) {
    FJ_UNROLL
    for (int atom = 0; atom < kAtoms; ++atom, box.at[0] += kAtomRowBytes / bytes_of(Type)) {
      tma_load(address(to_row, atom), map, box, full);
    }
  }

  // Starts the way from memory to L2 for a load whose buffer is still in use.
  FJ_DEVICE static void prefetch(const TensorMap& map, const Rows& tensor, int batch, int head,
                                 TileSide rows) {
    prefetch_box(map, box_at<Type>(tensor, kRows, batch, head, rows.row, rows.loaded));
  }
  FJ_DEVICE static void prefetch_box(const TensorMap& map, Coordinates box) {
    FJ_UNROLL
    for (int atom = 0; atom < kAtoms; ++atom, box.at[0] += kAtomRowBytes / bytes_of(Type)) {
      tma_prefetch(map, box);
    }
  }

  // From a left operand in registers to 64 rows of the tile.
  template <int N>
  FJ_DEVICE void write(int from_row, const u32 (&operand)[N], u32 from_step = 0) {
    const u32 first = first_matrix_row(from_row);
    FJ_UNROLL
    for (int i = 0; i < N / 4; ++i)
      store_matrices(matrix_row(first, from_step + i), operand + 4 * i);
  }
  FJ_DEVICE static u32 matrix_row(u32 first, int depth_step) {
    return (first ^ depth_step % 4 * 32) + depth_step / 4 * kAtomBytes;
  }

 private:
  FJ_DEVICE u32 first_matrix_row(int from_row) const {
    const int row = warp_in_group() * 16 + lane_index() % 16;
    return opaque(address(from_row + row) + (lane_index() / 16 ^ row % 8) * 16);
  }
};

// An operand whose sum runs along the tile's columns, as Q and K in Q K', or along some of them.
template <class TileType, int Bytes = TileType::kRowBytes>
struct AlongColumns {
  static constexpr bool kTransposed = false;
  static constexpr FloatType kType = TileType::kType;
  static constexpr int kSteps = round_up(Bytes, 32) / 32;

  FJ_DEVICE explicit AlongColumns(const TileType& tile, int from_row = 0, int from_atom = 0)
      : first_(opaque(tile.address(from_row, from_atom) / 16 | 1 << 16)) {}
  FJ_DEVICE u32 operator[](int step) const {
    return first_ + (step / 4 * TileType::kAtomBytes + step % 4 * 32) / 16;
  }

 private:
  const u32 first_;
};

// An operand whose sum runs down the tile's rows, as V in P V.
template <class TileType>
struct DownRows {
  static constexpr bool kTransposed = true;
  static constexpr FloatType kType = TileType::kType;
  static constexpr int kSteps = TileType::kRows / kProductDepth;

  FJ_DEVICE explicit DownRows(const TileType& tile, int from_atom = 0)
      : first_(opaque(tile.address(0, from_atom) / 16 | TileType::kAtomBytes / 16 << 16)) {}
  FJ_DEVICE u32 operator[](int step) const {
    return first_ + step * kProductDepth * kAtomRowBytes / 16;
  }

  // For a result of 64 x 64, whose transpose takes the same operands the other way round.
  template <class Other>
  FJ_DEVICE void swap_if(bool condition, DownRows<Other>& other) {
    static_assert(Other::kRows == TileType::kRows && Other::kType == kType);
    const u32 own = first_;
    first_ = condition ? other.first_ : own;
    other.first_ = condition ? own : other.first_;
  }

 private:
  template <class>
  friend struct DownRows;

  u32 first_;
};

// Both issue steps [From, To) of the sum in result = a b, or result += a b, as one group of
// asynchronous instructions. A wgmma_fence() must have come since the registers were last written.
template <int From = 0, int To = -1, int N, class Left, class Right>
FJ_DEVICE void issue(float (&result)[N], const Left& a, const Right& b, bool add) {
  static_assert(Left::kSteps == Right::kSteps);
  FJ_UNROLL
  for (int step = From; step < (To < 0 ? Right::kSteps : To); ++step) {
    wgmma_shared<Right::kType, 2 * N, Left::kTransposed, Right::kTransposed>(
        result, a[step], b[step], add || step > 0);
  }
  wgmma_commit();
}

template <int From = 0, int To = -1, int N, int M, class Right>
FJ_DEVICE void issue(float (&result)[N], const u32 (&a)[M], const Right& b, bool add) {
  static_assert(M == 4 * Right::kSteps);
  FJ_UNROLL
  for (int step = From; step < (To < 0 ? Right::kSteps : To); ++step) {
    wgmma_registers<Right::kType, 2 * N, Right::kTransposed>(result, a + 4 * step, b[step],
                                                             add || step > 0);
  }
  wgmma_commit();
}

// The whole sum, with its fence.
template <int N, class Left, class Right>
FJ_DEVICE void multiply(float (&result)[N], const Left& a, const Right& b, bool add) {
  wgmma_fence();
  issue(result, a, b, add);
}

// Waits until only the latest `Pending` products are running; `used` are those of the others.
template <int Pending, class... Registers>
FJ_DEVICE void await_products(Registers&... used) {
  wgmma_wait<Pending>();
  (pin(used), ...);
}

// For the scheduler warp, which knows an item's rows long before they are loaded: one lane calls
// prefetch(rows) for each consumer's share.
template <class Prefetch>
FJ_DEVICE void prefetch_groups(const Step& item, Prefetch prefetch) {
  if (!elect_one()) return;
  FJ_NO_UNROLL
  for (int skipped = 0; skipped < item.stored_rows; skipped += kGroupRows) {
    prefetch(TileSide{item.rows.row + skipped, 0, least(item.stored_rows - skipped, kGroupRows)});
  }
}

// One consumer's share of the rows that an item holds.
FJ_DEVICE TileSide group_rows(const Step& step, int group) {
  const int skipped = group * kGroupRows;
  return {step.rows.row + skipped, step.rows.position + skipped,
          clamped(step.rows.loaded - skipped, 0, kGroupRows)};
}

}  // namespace fj
