#pragma once

#include <array>

#include "harness/machine.cuh"

namespace fj::harness {

/// What the mock driver keeps in a tensor map's 128 opaque bytes.
struct TensorMap {
  static constexpr u32 kMagic = 0x70616d74;
  static constexpr int kRank = 5;

  u32 magic;
  bool swizzled;
  bool is_fp32;
  Address base;
  std::array<i64, kRank> extents;
  std::array<i64, kRank> strides_bytes;  ///< the first is the size of an element
  std::array<int, kRank> box;
};
static_assert(sizeof(TensorMap) <= 128);

}  // namespace fj::harness
