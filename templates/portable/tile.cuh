// A matrix in shared memory, and the copies that fill it.
#pragma once

#include "common/parameters.cuh"
#include "common/step.cuh"
#include "common/tensor.cuh"
#include "ptx/barrier.cuh"
#include "ptx/copy.cuh"

namespace fj {

constexpr int kThreads = Config::kWarps * kWarpThreads;
constexpr int kChunkBytes = 16;
constexpr int kLineChunks = 8;
constexpr int kLineBytes = kLineChunks * kChunkBytes;

// What is derived from these is cheaper to compute again than to keep in a register.
FJ_DEVICE u32 warp_index() { return opaque(thread_index()) / kWarpThreads; }
FJ_DEVICE u32 lane_bits() { return opaque(thread_index()) % kWarpThreads; }

// Panels of 128 bytes a row, one after another. A row's number permutes its 16-byte chunks, so that
// the same chunk of eight rows lies in all the banks. Zeros fill the width up to a multiple of 16.
template <int Height, int Width, FloatType Type = Config::kScoreType>
struct alignas(kLineBytes) Tile {
  static constexpr int kRows = Height;
  static constexpr int kWidth = Width;
  static constexpr FloatType kType = Type;
  static constexpr int kChunks = Width * bytes_of(Type) / kChunkBytes;
  static constexpr int kPaddedChunks = round_up(Width, 16) * bytes_of(Type) / kChunkBytes;
  static constexpr int kPanelBytes = Height * kLineBytes;

  FJ_DEVICE static u32 chunk_of(u32 column) { return column / (kChunkBytes / bytes_of(Type)); }

  FJ_DEVICE u32 address(u32 row, u32 chunk) const {
    return shared_address(bytes) + chunk / kLineChunks * kPanelBytes + row * kLineBytes +
           (chunk ^ row) % kLineChunks * kChunkBytes;
  }
  // The address so many rows and chunks further, if neither sum carries in its three low bits.
  FJ_DEVICE static u32 moved(u32 address, int rows, int chunks) {
    return (address ^ (chunks ^ rows) % kLineChunks * kChunkBytes) + rows * kLineBytes +
           chunks / kLineChunks * kPanelBytes;
  }

  // Every `Lanes`th chunk of a row, from `chunk` on; `target` and `source` are that chunk's.
  template <int Lanes>
  FJ_DEVICE static void copy_row(u32 target, const char* source, int chunk, bool exists) {
    FJ_UNROLL
    for (int i = 0; i < kPaddedChunks; i += Lanes) {
      if (i + Lanes <= kPaddedChunks || i + chunk < kPaddedChunks) {
        copy_async<kChunkBytes>(moved(target, 0, i), source + i * kChunkBytes,
                                exists && (i + Lanes <= kChunks || i + chunk < kChunks));
      }
    }
  }

  // The whole block calls. The rows after those that `side` has loaded become zeros.
  FJ_DEVICE void fetch(const Rows& tensor, int batch, int head, TileSide side) {
    constexpr int kRowsAtOnce = kThreads / kLineChunks;
    const u32 thread = opaque(thread_index());
    const int row = thread / kLineChunks;
    const int chunk = thread % kLineChunks;
    const u32 target = address(row, chunk);
    const char* source = static_cast<const char*>(tensor.data) + chunk * kChunkBytes +
                         offset_of(tensor, batch, side.row + row, head) * bytes_of(Type);
    const int rows_left = side.loaded - row;
    FJ_UNROLL
    for (int i = 0; i < Height; i += kRowsAtOnce) {
      if (i + kRowsAtOnce <= Height || i + row < Height) {
        copy_row<kLineChunks>(moved(target, i, 0), source, chunk, i < rows_left);
      }
      source += tensor.row_stride * (kRowsAtOnce * bytes_of(Type));
    }
  }

  char bytes[round_up(kPaddedChunks, kLineChunks) / kLineChunks * kPanelBytes];
};

template <bool ValuesInKeys>
struct KeysAndValues {
  Tile<kTileColumns, Config::kHeadDim, Config::kKeyType> k;
  Tile<kTileColumns, Config::kValueDim, Config::kValueType> v;

  FJ_DEVICE auto& values() { return v; }
};
template <>
struct KeysAndValues<true> {
  Tile<kTileColumns, Config::kHeadDim, Config::kKeyType> k;

  FJ_DEVICE auto& values() { return k; }
};

}  // namespace fj
