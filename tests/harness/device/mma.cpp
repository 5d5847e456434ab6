// One warp's matrix instructions. The last lane to come does the work for all.
#include <bit>
#include <cmath>
#include <cstring>

#include "device/memory.hpp"
#include "device/scheduler.hpp"

namespace fj::harness {
namespace {

struct ProductPart {
  FloatType type;
  float* d;
  const u32* a;
  const u32* b;
};

struct MatrixPart {
  u32* registers;
  const void* row;
  int count;
  bool transposed;
};

template <class Part>
const Part& part_of(const u64* parts, int lane) {
  return *reinterpret_cast<const Part*>(parts[lane]);
}

// A word holds two neighbouring places of the depth, or one tf32 number and nothing.
std::array<float, 2> numbers_in(u32 word, FloatType type) {
  if (type == FloatType::fp32) return {std::bit_cast<float>(word & 0xffffe000), 0};
  if (type == FloatType::fp16) return {half_to_float(word & 0xffff), half_to_float(word >> 16)};
  return {std::bit_cast<float>(word << 16), std::bit_cast<float>(word & 0xffff0000)};
}

float truncated(double x) {
  const auto nearest = static_cast<float>(x);
  return std::abs(nearest) > std::abs(x) ? std::nextafter(nearest, 0.0F) : nearest;
}

// Only fp32 operands are accurate enough to show that the tensor cores truncate their sums.
template <class Sum>
void multiply_in(const u64* parts, FloatType type) {
  float a[16][16];
  float b[16][8];
  for (int lane = 0; lane < kWarpSize; ++lane) {
    const auto& part = part_of<ProductPart>(parts, lane);
    for (int i = 0; i < 8; ++i) {
      const int depth = i / 4 * 8 + lane % 4 * 2 + i % 2;
      a[lane / 4 + i / 2 % 2 * 8][depth] = numbers_in(part.a[i / 2], type)[i % 2];
      if (i / 2 % 2 == 0) b[depth][lane / 4] = numbers_in(part.b[i / 4], type)[i % 2];
    }
  }
  for (int row = 0; row < 16; ++row) {
    Sum sums[8] = {};
    for (int depth = 0; depth < 16; ++depth) {
      for (int column = 0; column < 8; ++column)
        sums[column] += Sum{a[row][depth]} * b[depth][column];
    }
    for (int column = 0; column < 8; ++column) {
      float& d = part_of<ProductPart>(parts, row % 8 * 4 + column / 2).d[row / 8 * 2 + column % 2];
      d = sizeof(Sum) == sizeof(float) ? static_cast<float>(sums[column] + d)
                                       : truncated(sums[column] + d);
    }
  }
}

void multiply(const u64* parts) {
  const FloatType type = part_of<ProductPart>(parts, 0).type;
  if (type == FloatType::fp32) return multiply_in<double>(parts, type);
  multiply_in<float>(parts, type);
}

void distribute(const u64* parts) {
  const auto& first = part_of<MatrixPart>(parts, 0);
  for (int matrix = 0; matrix < first.count; ++matrix) {
    std::array<Chunk, 8> rows{};
    for (int row = 0; row < 8; ++row) {
      std::memcpy(&rows[row], part_of<MatrixPart>(parts, 8 * matrix + row).row, sizeof(Chunk));
    }
    for (int lane = 0; lane < kWarpSize; ++lane) {
      const auto element = [&](int i) -> u32 {
        return first.transposed ? rows[lane % 4 * 2 + i][lane / 4]
                                : rows[lane / 4][lane % 4 * 2 + i];
      };
      part_of<MatrixPart>(parts, lane).registers[matrix] = element(0) | element(1) << 16;
    }
  }
}

}  // namespace

void warp_product(FloatType type, float* d, const u32* a, const u32* b) {
  const ProductPart part{type, d, a, b};
  cooperate("mma", reinterpret_cast<u64>(&part), multiply);
}

void read_matrices(u32* registers, u32 address, int count, bool transposed) {
  const bool gives_row = current_thread().lane() < 8 * count;
  const MatrixPart part{registers, gives_row ? shared_pointer(address, 16, 16) : nullptr, count,
                        transposed};
  cooperate(transposed ? "load_transposed_matrices" : "load_matrices", reinterpret_cast<u64>(&part),
            distribute);
}

}  // namespace fj::harness
