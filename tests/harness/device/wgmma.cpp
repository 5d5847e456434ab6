// The tensor cores. A product is computed as late as it may be: by the first wait that covers it.
#include <algorithm>
#include <bit>
#include <cstring>

#include "device/memory.hpp"
#include "device/scheduler.hpp"

namespace fj::harness {
namespace {

constexpr int kDepth = 16;  // of 16-bit operands; fp8 has twice as much
constexpr int kWarpRows = 16;
constexpr int kMaxColumns = 256;

using Vector = float __attribute__((vector_size(32)));
// Both operands with the depth as the outer axis. A has only one warp's rows.
using MatrixA = std::array<std::array<float, kWarpRows>, 2 * kDepth>;
using MatrixB = std::array<std::array<float, kMaxColumns>, 2 * kDepth>;

// Copies rows (of A) or columns (of B) [first, first + count) of an operand in shared memory.
// Untransposed, chunk 2 i + h is half h of the depth of line i. Transposed, chunk 16 g + k is
// lines 8 g to 8 g + 7 at depth k.
void gather(u32 descriptor, bool transposed, int first, int count, Chunk* chunks) {
  if ((descriptor & 0xc000c000) != 0) fault("gives wgmma the malformed descriptor %#x", descriptor);
  const u32 start = (descriptor & 0x3fff) * 16;
  const u32 leading = (descriptor >> 16) * 16;
  for (int i = 0; i < 2 * count; ++i) {
    const u32 line = first + (transposed ? i / kDepth * 8 : i / 2);
    const u32 offset = transposed ? line / 64 * leading + i % kDepth * 128 + line % 64 * 2
                                  : line * 128 + i % 2 * 16;
    std::memcpy(&chunks[i], shared_pointer(swizzle(start + offset), 16, 16), sizeof(Chunk));
  }
}

std::array<float, 8> widen(const Chunk& chunk, FloatType type) {
  std::array<float, 8> values{};
  if (type == FloatType::bf16) {
    for (int i = 0; i < 8; ++i) values[i] = std::bit_cast<float>(u32{chunk[i]} << 16);
  } else {
    for (int i = 0; i < 8; ++i) values[i] = half_to_float(chunk[i]);
  }
  return values;
}

bool is_fp8(FloatType type) { return bytes_of(type) == 1; }

float fp8_at(const Chunk& chunk, int index, FloatType type) {
  return half_to_float(fp8_to_half(chunk[index / 2] >> index % 2 * 8 & 0xff, type));
}

template <class Matrix>
void unpack_shared(const Chunk* chunks, int count, bool transposed, FloatType type,
                   Matrix& matrix) {
  if (is_fp8(type)) {
    for (int i = 0; i < 2 * count; ++i) {
      for (int j = 0; j < 16; ++j) matrix[i % 2 * 16 + j][i / 2] = fp8_at(chunks[i], j, type);
    }
    return;
  }
  for (int i = 0; i < 2 * count; ++i) {
    const std::array<float, 8> values = widen(chunks[i], type);
    if (transposed) {
      std::ranges::copy(values, &matrix[i % kDepth][i / kDepth * 8]);
    } else {
      for (int j = 0; j < 8; ++j) matrix[i % 2 * 8 + j][i / 2] = values[j];
    }
  }
}

void unpack_registers(const Chunk* lanes, FloatType type, MatrixA& matrix) {
  for (int lane = 0; lane < kWarpSize; ++lane) {
    if (is_fp8(type)) {
      for (int j = 0; j < 16; ++j) {
        matrix[j / 8 * 16 + lane % 4 * 4 + j % 4][j / 4 % 2 * 8 + lane / 4] =
            fp8_at(lanes[lane], j, type);
      }
      continue;
    }
    const std::array<float, 8> values = widen(lanes[lane], type);
    for (int j = 0; j < 8; ++j) {
      matrix[j / 4 * 8 + lane % 4 * 2 + j % 2][j / 2 % 2 * 8 + lane / 4] = values[j];
    }
  }
}

// One warp's rows, in tiles of 8 x 8. Of each, lane l holds elements 2 l and 2 l + 1.
#ifdef __x86_64__
__attribute__((target_clones("fma", "default")))
#endif
void multiply(const MatrixA& a, const MatrixB& b, int n, bool add, float* const* d) {
  for (int tile = 0; tile < n / 4; ++tile) {
    std::array<Vector, 8> sums{};
    for (int k = 0; k < kDepth; ++k) {
      Vector columns;
      std::memcpy(&columns, &b[k][tile / 2 * 8], sizeof(columns));
      for (int row = 0; row < 8; ++row) sums[row] += a[k][tile % 2 * 8 + row] * columns;
    }
    const auto values = std::bit_cast<std::array<float, 64>>(sums);
    for (int lane = 0; lane < kWarpSize; ++lane) {
      float* pair = d[lane] + 2 * tile;
      for (int i = 0; i < 2; ++i) pair[i] = values[2 * lane + i] + (add ? pair[i] : 0.0F);
    }
  }
}

// The fp8 tensor cores cut each term, and then the sum, to 13 bits after the leading bit of the
// largest, towards zero. The sum so far is one of the terms.
#ifdef __x86_64__
__attribute__((target_clones("avx2", "default")))
#endif
void multiply_fp8(const MatrixA& a, const MatrixB& b, int n, bool add, float* const* d) {
  using Integers = int __attribute__((vector_size(32)));
  constexpr int kKeptBits = 13;
  constexpr int kExponent = 0x7f800000;
  constexpr int kKept = -(1 << (23 - kKeptBits));
  std::array<Vector, 2 * kDepth + 1> terms{};
  for (int line = 0; line < kWarpRows * n / 8; ++line) {
    const int row = line % kWarpRows;
    const int group = line / kWarpRows;
    const auto result = [&](int i) -> float& {
      return d[row % 8 * 4 + i / 2][group * 4 + row / 8 * 2 + i % 2];
    };
    for (int i = 0; add && i < 8; ++i) terms.back()[i] = result(i);
    for (int k = 0; k < 2 * kDepth; ++k) {
      std::memcpy(&terms[k], &b[k][std::size_t{8} * group], sizeof(Vector));
      terms[k] *= a[k][row];
    }
    Integers largest = Integers{} + ((kKeptBits + 1) << 23);
    Vector uncut{};
    for (const Vector& term : terms) {
      const Integers exponent = reinterpret_cast<Integers>(term) & kExponent;
      largest = exponent > largest ? exponent : largest;
      uncut += term;
    }
    const auto unit = reinterpret_cast<Vector>(largest - (kKeptBits << 23));
    const Vector inverse = 1 / unit;
    Vector sum{};
    for (const Vector& term : terms) {
      sum += __builtin_convertvector(__builtin_convertvector(term * inverse, Integers), Vector);
    }
    const auto cut = reinterpret_cast<Vector>(reinterpret_cast<Integers>(sum * unit) & kKept);
    for (int i = 0; i < 8; ++i) result(i) = largest[i] == kExponent ? uncut[i] : cut[i];
  }
}

void check_unchanged(const Chunk* then, u32 descriptor, bool transposed, int first, int count,
                     char name) {
  static std::array<Chunk, 2 * kMaxColumns> now;
  gather(descriptor, transposed, first, count, now.data());
  if (std::memcmp(then, now.data(), sizeof(Chunk) * 2 * count) != 0) {
    fault("finds that operand %c of a wgmma, at shared offset %u, changed in flight", name,
          shared_offset((descriptor & 0x3fff) * 16));
  }
}

void complete(const PendingProduct& product) {
  const Product& shape = product.shape;
  static MatrixA a;
  static MatrixB b;
  check_unchanged(product.b.data(), shape.b, shape.transpose_b, 0, shape.n, 'B');
  unpack_shared(product.b.data(), shape.n, shape.transpose_b, shape.type, b);
  for (int first = 0; first < kWarpgroupSize; first += kWarpSize) {
    const Chunk* chunks = &product.a[first];
    if (shape.a_registers == nullptr) {
      check_unchanged(chunks, shape.a, shape.transpose_a, first / 2, kWarpRows, 'A');
      unpack_shared(chunks, kWarpRows, shape.transpose_a, shape.type, a);
    } else {
      for (int i = first; i < first + kWarpSize; ++i) {
        if (std::memcmp(&product.a[i], product.a_registers[i], sizeof(Chunk)) != 0) {
          fault("finds that the A registers of a wgmma changed in flight, in thread %d of 128", i);
        }
      }
      unpack_registers(chunks, shape.type, a);
    }
    if (is_fp8(shape.type)) {
      multiply_fp8(a, b, shape.n, shape.add, &product.d[first]);
    } else {
      multiply(a, b, shape.n, shape.add, &product.d[first]);
    }
  }
}

Warpgroup& warpgroup_of(const Thread& thread) {
  auto& warpgroups = thread.block().warpgroups;
  const std::size_t index = thread.index / kWarpgroupSize;
  if (index >= warpgroups.size()) fault("uses wgmma outside a whole warpgroup");
  return warpgroups[index];
}

bool same_instruction(const Product& x, const Product& y) {
  return x.type == y.type && x.n == y.n && x.transpose_a == y.transpose_a &&
         x.transpose_b == y.transpose_b && x.add == y.add && x.a == y.a && x.b == y.b &&
         (x.a_registers == nullptr) == (y.a_registers == nullptr);
}

}  // namespace

void product_fence() {
  exchange("wgmma_fence", 0);
  current_thread().fenced = true;
}

void product_issue(const Product& product) {
  Thread& self = current_thread();
  Warpgroup& group = warpgroup_of(self);
  if (!self.fenced) fault("issues a wgmma with no wgmma_fence since it last waited for all");
  const std::size_t index = self.products_issued++ - group.completed;
  if (index == group.pending.size()) {
    if (product.n < 8 || product.n > kMaxColumns || product.n % 8 != 0) {
      fault("issues a wgmma with N = %d; it must be a multiple of 8 up to 256", product.n);
    }
    if (is_fp8(product.type) && (product.transpose_a || product.transpose_b)) {
      fault("issues an fp8 wgmma with a transposed operand, which only 16-bit types may have");
    }
    PendingProduct& added = group.pending.emplace_back();
    added.shape = product;
    added.waits_before = self.product_waits;
    gather(product.b, product.transpose_b, 0, product.n, added.b.data());
  }
  PendingProduct& pending = group.pending[index];
  if (!same_instruction(product, pending.shape)) {
    fault("issues a wgmma whose shape or descriptors differ from those of its warpgroup");
  }
  if (self.product_waits != pending.waits_before) {
    fault("has not come to the same wgmma_waits as the rest of its warpgroup");
  }
  const int member = self.index % kWarpgroupSize;
  const int warp = member / kWarpSize;
  pending.d[member] = product.d;
  pending.a_registers[member] = product.a_registers;
  if (product.a_registers != nullptr) {
    std::memcpy(&pending.a[member], product.a_registers, sizeof(Chunk));
  } else if ((pending.warps_seen >> warp & 1) == 0) {
    // A warp reads only its own rows of A, so the other warps may still be writing theirs.
    gather(product.a, product.transpose_a, warp * kWarpRows, kWarpRows,
           &pending.a[member - self.lane()]);
    pending.warps_seen |= 1U << warp;
  }
  if (++pending.issued == kWarpgroupSize) wake(group.waiters);
}

void product_commit() {
  exchange("wgmma_commit", 0);
  Thread& self = current_thread();
  self.product_groups.push_back(self.products_issued);
}

void product_wait(int pending) {
  Thread& self = current_thread();
  if (self.lane() == 0) preempt();
  exchange("wgmma_wait", 0);
  ++self.product_waits;
  auto& commits = self.product_groups;
  if (std::ssize(commits) <= pending) return;
  const int needed = commits[commits.size() - pending - 1];
  commits.erase(commits.begin(), commits.end() - pending);
  Warpgroup& group = warpgroup_of(self);
  while (group.completed < needed) {
    if (group.pending.front().issued < kWarpgroupSize) {
      suspend({Wait::Kind::product}, group.waiters);
    } else {
      complete(group.pending.front());
      group.pending.pop_front();
      ++group.completed;
    }
  }
  if (needed == self.products_issued) self.fenced = false;
}

void finish_products() {
  for (const Warpgroup& group : current_thread().block().warpgroups) {
    if (!group.pending.empty()) fault("ends its block with a wgmma in flight");
  }
}

}  // namespace fj::harness
