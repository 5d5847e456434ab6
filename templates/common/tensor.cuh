// Addressing and converting tensors in global memory.
#pragma once

#include "ptx/math.cuh"

namespace fj {

struct alignas(16) Words4 {
  u32 at[4];
};
struct alignas(16) Floats4 {
  float at[4];
};
struct alignas(8) Floats2 {
  float at[2];
};

FJ_DEVICE i64 offset_of(const Rows& rows, int batch, int row, int head) {
  return batch * rows.batch_stride + row * rows.row_stride + head * rows.head_stride;
}

template <class Element>
FJ_DEVICE Element* row_of(const Rows& rows, int batch, int row, int head) {
  return static_cast<Element*>(rows.data) + offset_of(rows, batch, row, head);
}

FJ_DEVICE float from_16_bits(FloatType type, u32 bits) {
  const auto low = static_cast<unsigned short>(bits);
  return type == FloatType::bf16 ? from_bf16(low) : from_fp16(low);
}

FJ_DEVICE float read_number(const void* data, FloatType type, i64 index) {
  if (type == FloatType::fp32) return static_cast<const float*>(data)[index];
  return from_16_bits(type, static_cast<const unsigned short*>(data)[index]);
}

FJ_DEVICE float read_number(const PerHead& values, int head) {
  return read_number(values.data, values.type, head * values.stride);
}

}  // namespace fj
