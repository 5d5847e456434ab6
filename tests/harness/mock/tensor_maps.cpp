// The mock libcuda's cuTensorMapEncodeTiled, with the rules that cuda.h gives for it.
#include <cstring>

#include "device/memory.hpp"
#include "device/tensor_map.hpp"
#include "mock/driver.hpp"

namespace flashjit::detail::cuda {

using fj::harness::require;
using fj::harness::TensorMap;

namespace {

// 0 for a CUtensorMapDataType other than UINT8, UINT16 and FLOAT32.
int bytes_of_element(int element) {
  return element == 0 ? 1 : element == 1 ? 2 : element == 7 ? 4 : 0;
}

}  // namespace

Result cuTensorMapEncodeTiled(void* map, int element, std::uint32_t rank, void* base,
                              const std::uint64_t* extents, const std::uint64_t* strides_bytes,
                              const std::uint32_t* box, const std::uint32_t* steps, int interleave,
                              int swizzle, int, int fill) {
  return fj::harness::guarded([&] {
    const int element_bytes = bytes_of_element(element);
    require(rank == TensorMap::kRank && interleave == kTensorMapInterleaveNone &&
                fill == kTensorMapFillZero && (swizzle == 0 || swizzle == kTensorMapSwizzle128) &&
                element_bytes != 0,
            "the test harness does not model this kind of tensor map");
    require(reinterpret_cast<Address>(map) % 64 == 0, "a tensor map is aligned to 64 bytes");
    require(reinterpret_cast<Address>(base) % 16 == 0, "a tensor's base is aligned to 16 bytes");
    TensorMap encoded{};
    encoded.magic = TensorMap::kMagic;
    encoded.swizzled = swizzle != 0;
    encoded.is_fp32 = element == kTensorMapFloat32;
    encoded.base = reinterpret_cast<Address>(base);
    std::uint64_t box_bytes = element_bytes;
    for (int axis = 0; axis < TensorMap::kRank; ++axis) {
      const std::uint64_t stride = axis == 0 ? element_bytes : strides_bytes[axis - 1];
      require(extents[axis] >= 1 && extents[axis] <= 1ULL << 32, "an extent is from 1 to 2^32");
      require(axis == 0 || (stride % 16 == 0 && stride < 1ULL << 40),
              "a stride is a multiple of 16 bytes below 2^40");
      require(box[axis] >= 1 && box[axis] <= 256, "a box has from 1 to 256 elements on each axis");
      require(steps[axis] == 1, "the test harness models only element strides of 1");
      encoded.extents[axis] = static_cast<fj::i64>(extents[axis]);
      encoded.strides_bytes[axis] = static_cast<fj::i64>(stride);
      encoded.box[axis] = static_cast<int>(box[axis]);
      box_bytes *= box[axis];
    }
    const int row_bytes = encoded.box[0] * element_bytes;
    require(row_bytes % 16 == 0, "a box's row is a multiple of 16 bytes");
    require(!encoded.swizzled || row_bytes <= 128, "a swizzled box's row has up to 128 bytes");
    require(!encoded.swizzled || row_bytes == 128,
            "the test harness models only swizzled rows of 128 bytes");
    require(box_bytes <= fj::harness::kMaxSharedBytes, "a box fits in shared memory");
    std::memcpy(map, &encoded, sizeof(encoded));
  });
}

}  // namespace flashjit::detail::cuda
