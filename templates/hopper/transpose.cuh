// Turns a tile of fp8 values on its side, since the fp8 tensor cores sum only along a tile's rows
// of bytes. Each 16 keys end up in the order 0 1 8 9, 2 3 10 11, ..., which is how a lane's scores
// pack into the left operand, so the weights need no shuffle.
#pragma once

#include "hopper/tile.cuh"

namespace fj {

constexpr int kTransposeBlock = 32;

// A lane's address in one block of a tile after another. It moves on from the last, because the
// assistants have no registers for each place in the swizzle.
struct BlockCursor {
  u32 address;
  int place = 0;

  template <class TileType>
  FJ_DEVICE u32 at(int down, int across) {
    address = opaque(address ^ (place ^ across % 4) * kTransposeBlock);
    place = across % 4;
    return address + across / 4 * TileType::kSlabBytes + down * kTransposeBlock * kSlabRowBytes;
  }
};

// Both assistant warps call. Of each block of 32 keys and 32 columns, a warp takes 16 columns.
template <class Target, class Source>
FJ_DEVICE void transpose_tile(Target& target, const Source& source, int warp) {
  static_assert(Config::kAssistantWarps == 2 && Source::kRows % kTransposeBlock == 0);
  constexpr int kKeyBlocks = Source::kRows / kTransposeBlock;
  constexpr int kBlocks = Target::kRows / kTransposeBlock * kKeyBlocks;
  // Shared memory answers slowly, so as many loads are in flight as the registers allow.
  constexpr int kAhead = Config::kProducerRegisters > 32 ? 4 : 2;
  const u32 lane = lane_index();
  // A lane receives two neighbouring columns. The upper lanes store the odd one first, which puts
  // the rows of each stored matrix in different banks.
  const u32 first_bytes = lane < 16 ? 0x6420 : 0x7531;
  const u32 second_bytes = first_bytes ^ 0x1111;
  const u32 column = 16 * warp + lane % 8 * 2 + (lane / 4 ^ lane / 8) % 2;
  BlockCursor from{source.chunk_address(lane, warp)};
  BlockCursor to{target.chunk_address(column, lane / 16)};

  u32 pairs[kBlocks][4];
  FJ_UNROLL
  for (int i = 0; i < kBlocks + kAhead; ++i) {
    const int block = i - kAhead;
    u32 words[4];
    FJ_UNROLL
    for (int j = 0; block >= 0 && j < 4; ++j) {
      words[j] = pick_bytes(pairs[block][j & 2], pairs[block][j | 1],
                            j % 2 == 0 ? first_bytes : second_bytes);
    }
    if (i < kBlocks) {
      load_transposed_matrices(pairs[i], from.at<Source>(i % kKeyBlocks, i / kKeyBlocks));
    }
    if (block >= 0) store_matrices(to.at<Target>(block / kKeyBlocks, block % kKeyBlocks), words);
  }
}

}  // namespace fj
