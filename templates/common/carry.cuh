// What both kernels that append to a KV cache share. Types are known only at run time.
#pragma once

#include "common/chunk.cuh"
#include "common/fp8.cuh"
#include "common/parameters.cuh"

namespace fj {

FJ_DEVICE void store_quantised(const Rows& tensor, i64 index, Chunk chunk, float descale) {
  u64 bytes = 0;
  FJ_UNROLL
  for (int i = 0; i < Chunk::kSize; i += 2) {
    const float low = chunk[i] / descale;
    const float high = chunk[i + 1] / descale;
    const u64 pair = tensor.type == FloatType::e4m3 ? to_fp8<FloatType::e4m3>(low, high)
                                                    : to_fp8<FloatType::e5m2>(low, high);
    bytes |= pair << 8 * i;
  }
  *Chunk::at<u64, char>(tensor, index) = bytes;
}

// A group of kLanesPerRow lanes calls, with the vector's offsets in the part's two tensors. An fp8
// source is copied; of any other, `load(column)` gives each chunk.
template <class Load>
FJ_DEVICE void carry_vector(const AppendPart& part, i64 source, i64 target, int request, int head,
                            Load load) {
  const Descale& descales = part.descale;
  const float descale =
      descales.data == nullptr
          ? 1
          : descales.data[request * descales.batch_stride + head * descales.head_stride];
  FJ_NO_UNROLL
  for (int column = thread_index() % kLanesPerRow * Chunk::kSize; column < part.extents.width;
       column += kLanesPerRow * Chunk::kSize) {
    if (bytes_of(part.source.type) == 1) {
      *Chunk::at<u64, char>(part.target, target + column) =
          *Chunk::at<u64, char>(part.source, source + column);
      continue;
    }
    Chunk chunk = load(column);
    if (bytes_of(part.target.type) == 1) {
      store_quantised(part.target, target + column, chunk, descale);
    } else {
      chunk.store(part.target, target + column);
    }
  }
}

// Shares all pairs of `count` things among the blocks from `first_block` on, in squares of
// kRowThreads. Calls visit(first row, first column).
template <class Visit>
FJ_DEVICE void for_each_square(int count, int first_block, Visit visit) {
  const int side = (count + kRowThreads - 1) / kRowThreads;
  FJ_NO_UNROLL
  for (i64 square = block_index() - first_block; square < i64{side} * side;
       square += num_blocks() - first_block) {
    visit(static_cast<int>(square / side) * kRowThreads,
          static_cast<int>(square % side) * kRowThreads);
  }
}

}  // namespace fj
