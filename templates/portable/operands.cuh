// The ways in which a warp reads the operands of a product. A product goes in rounds of 32 bytes of
// depth. A left operand gives an M tile of 16 rows at a time, and a right one a block of 16
// columns.
//
// Two types lie in another order than the tensor cores expect, which does no harm as long as both
// operands agree. Where fp32 has its depth down a tile's rows, the even places come before the odd
// ones, as a result lies in registers. Along a row of fp8, the even pairs come before the odd
// pairs.
#pragma once

#include "common/fp8.cuh"
#include "common/fragment.cuh"
#include "portable/tile.cuh"
#include "ptx/memory.cuh"
#include "ptx/mma.cuh"

namespace fj {

using Fragment = u32[4];

// A lane's address for four matrices of 8 rows and a chunk, taken down first or across first.
template <class TileType>
FJ_DEVICE u32 down_then_across(const TileType& tile, u32 row, u32 chunk) {
  return opaque(tile.address(row + lane_bits() % 16, chunk + lane_bits() / 16));
}
template <class TileType>
FJ_DEVICE u32 across_then_down(const TileType& tile, u32 row, u32 chunk) {
  const u32 lane = lane_bits();
  return opaque(tile.address(row + lane / 16 * 8 + lane % 8, chunk + lane / 8 % 2));
}

template <FloatType Type>
FJ_DEVICE void widen_word(u32 word, u32& low, u32& high) {
  low = from_fp8<Type>(static_cast<unsigned short>(word));
  high = from_fp8<Type>(static_cast<unsigned short>(word >> 16));
}

// Left: an earlier result, or fragments that were read before.
template <FloatType Type, int MTiles, int Words>
struct LeftInRegisters {
  const u32 (&words)[MTiles][Words];

  FJ_DEVICE void load(Fragment& a, int m_tile, int round) const {
    FJ_UNROLL
    for (int i = 0; i < 4; ++i) {
      a[i] = words[m_tile][4 * round + (Type == FloatType::fp32 ? i % 2 * 2 + i / 2 : i)];
    }
  }
};

template <FloatType Type = Config::kWeightType, int MTiles, int Words>
FJ_DEVICE auto in_registers(const u32 (&words)[MTiles][Words]) {
  return LeftInRegisters<Type, MTiles, Words>{words};
}

// Left: a tile's rows.
template <class TileType>
class LeftRows {
 public:
  FJ_DEVICE LeftRows(const TileType& tile, u32 row) : address_(down_then_across(tile, row, 0)) {}

  FJ_DEVICE void load(Fragment& a, int m_tile, int round) const {
    load_matrices(a, TileType::moved(address_, 16 * m_tile, 2 * round));
  }

 private:
  u32 address_;
};

// Left: the columns of a tile that `write_operand` has filled.
template <class TileType>
class LeftColumns {
  static constexpr bool kFp32 = TileType::kType == FloatType::fp32;

 public:
  FJ_DEVICE LeftColumns(const TileType& tile, u32 column) {
    const u32 lane = lane_bits();
    const u32 chunk = TileType::chunk_of(column);
    address_ = kFp32 ? opaque(tile.address(lane % 4 * 2, chunk + lane / 4 % 2) + lane / 8 * 4)
                     : across_then_down(tile, 0, chunk);
  }

  FJ_DEVICE void load(Fragment& a, int m_tile, int round) const {
    if constexpr (kFp32) {
      FJ_UNROLL
      for (int i = 0; i < 4; ++i) {
        a[i] =
            load_shared_word(TileType::moved(address_, 8 * round + i / 2, 4 * m_tile + i % 2 * 2));
      }
    } else {
      load_transposed_matrices(a, TileType::moved(address_, 16 * round, 2 * m_tile));
    }
  }

 private:
  u32 address_;
};

// Right: a tile's rows are the result's columns, as K's are in Q K'.
template <class TileType>
class RightRows {
  static constexpr bool kFp8 = bytes_of(TileType::kType) == 1;

 public:
  FJ_DEVICE RightRows(const TileType& tile, u32 row)
      : address_(kFp8 ? opaque(tile.address(row + lane_bits() % 16, 0))
                      : across_then_down(tile, row, 0)) {}

  FJ_DEVICE static bool has(int) { return true; }

  FJ_DEVICE void load(Fragment& b, int block, int round) const {
    if constexpr (kFp8) {
      u32 words[2];
      load_two_matrices<false>(words, TileType::moved(address_, 16 * block, round));
      widen_word<TileType::kType>(words[0], b[0], b[1]);
      widen_word<TileType::kType>(words[1], b[2], b[3]);
    } else {
      load_matrices(b, TileType::moved(address_, 16 * block, 2 * round));
    }
  }

 private:
  u32 address_;
};

// Right: the depth runs down a tile's rows, as V's does in P V. With fp8 a block's even columns
// come before its odd ones, until `restore_columns`.
template <class TileType, int Groups = 1>
class RightColumns {
  static constexpr int kBytes = bytes_of(TileType::kType);

 public:
  FJ_DEVICE RightColumns(const TileType& tile, u32 row, u32 column) : column_(column) {
    const u32 lane = lane_bits();
    const u32 chunk = TileType::chunk_of(column);
    if constexpr (kBytes == 4) {
      address_ = opaque(tile.address(row + lane % 4 * 2, chunk + lane / 16) + lane / 4 % 4 * 4);
    } else if constexpr (kBytes == 2) {
      address_ = down_then_across(tile, row, chunk);
    } else {
      address_ = opaque(tile.address(row + lane % 16, chunk));
    }
  }

  // The last stripes may lie beyond the tile.
  FJ_DEVICE bool has(int block) const {
    return Groups == 1 ||
           striped_column(16 * block, Groups) + (Groups - 1) * kStripe < TileType::kWidth ||
           striped_column(16 * block, Groups) + column_ < TileType::kWidth;
  }

  FJ_DEVICE void load(Fragment& b, int block, int round) const {
    const int chunk = striped_column(16 * block, Groups) * kBytes / kChunkBytes;
    if constexpr (kBytes == 4) {
      FJ_UNROLL
      for (int i = 0; i < 4; ++i) {
        b[i] = load_shared_word(TileType::moved(address_, 8 * round + i % 2, chunk + i / 2 * 2));
      }
    } else if constexpr (kBytes == 2) {
      load_transposed_matrices(b, TileType::moved(address_, 16 * round, chunk));
    } else {
      u32 words[2];
      load_two_matrices<true>(words, TileType::moved(address_, 16 * round, chunk));
      widen_word<TileType::kType>(pick_bytes(words[0], 0, 0x3120), b[0], b[2]);
      widen_word<TileType::kType>(pick_bytes(words[1], 0, 0x3120), b[1], b[3]);
    }
  }

 private:
  u32 address_;
  int column_;
};

// Leaves a warp's part of a left operand in a tile, for LeftRows or LeftColumns.
template <class TileType, int MTiles, int Words>
FJ_DEVICE void write_operand(TileType& tile, u32 row, u32 column,
                             const u32 (&words)[MTiles][Words]) {
  constexpr bool kStoresMatrices = kCapability >= 90;
  const u32 chunk = TileType::chunk_of(column);
  const u32 first = kStoresMatrices
                        ? down_then_across(tile, row, chunk)
                        : opaque(tile.address(row + lane_bits() / 4, chunk) + lane_bits() % 4 * 4);
  FJ_UNROLL
  for (int n = 0; n < MTiles * Words / 4; ++n) {
    const int m_tile = n / (Words / 4);
    const int round = n % (Words / 4);
    Fragment a;
    in_registers(words).load(a, m_tile, round);
    if constexpr (kStoresMatrices) {
      store_matrices(TileType::moved(first, 16 * m_tile, 2 * round), a);
    } else {
      FJ_UNROLL
      for (int i = 0; i < 4; ++i) {
        store_shared(TileType::moved(first, 16 * m_tile + i % 2 * 8, 2 * round + i / 2),
                     float_from_bits(a[i]));
      }
    }
  }
}

}  // namespace fj
