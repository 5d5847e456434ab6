#pragma once

#include <array>
#include <limits>
#include <memory>

#include "runtime/backend/device.hpp"
#include "runtime/cpu/kernels.hpp"
#include "runtime/cpu/sequences.hpp"
#include "support/thread_pool.hpp"

namespace flashjit::detail::cpu {

constexpr float kInfinity = std::numeric_limits<float>::infinity();
/// The largest head size. Wider rows are handled in pieces.
constexpr int kMaxWidth = 576;

/// One vector or number of an fj::Rows.
struct RowIndex {
  int entry;
  int row;
  int head;

  [[nodiscard]] RowIndex below(int rows) const { return {entry, row + rows, head}; }
};

void* address_of(const fj::Rows& tensor, RowIndex at, int column = 0);

inline float descale_at(const fj::Descale& descale, int sequence, int kv_head) {
  if (descale.data == nullptr) return 1;
  return descale.data[sequence * descale.batch_stride + kv_head * descale.head_stride];
}

/// Rows of fp32 in scratch memory.
struct Matrix {
  float* data = nullptr;
  Index stride = 0;

  [[nodiscard]] float* operator[](Index row) const { return data + row * stride; }
  [[nodiscard]] Matrix below(Index rows) const { return {(*this)[rows], stride}; }
};

/// One query's softmax over some keys, whose weights are exp(score - peak) and sum to `total`.
struct SoftmaxState {
  float peak = -kInfinity;
  double total = 0;
};

/// What joins a softmax to give a result, and where that goes. Any may be absent.
struct RowResult {
  fj::Rows other_out;
  fj::LseRows other_lse;
  fj::PerHead sinks;
  int head_offset;
  fj::Rows out;
  fj::LseRows lse;
};

/// The caller's tensors, of any type and strides, as fp32.
class RowAccess {
 public:
  explicit RowAccess(const TileKernels& kernels);

  void read(const fj::Rows& tensor, RowIndex first, int rows, int width, Matrix target) const;
  /// For a tensor whose vectors are not contiguous.
  void read_columns(const fj::Rows& tensor, Index column_stride, RowIndex first, int rows,
                    int width, Matrix target) const;
  void write(const fj::Rows& tensor, RowIndex first, int rows, int width, Matrix source) const;
  void write(const fj::LseRows& lse, RowIndex at, float rounded, float residual) const;
  /// Adds to what the tensor holds if `add`. A null source is zero. `width` <= kMaxWidth.
  void deliver(const fj::Rows& tensor, RowIndex first, int rows, int width, Matrix source,
               bool add) const;

  [[nodiscard]] float number(const fj::Rows& tensor, RowIndex at) const;
  [[nodiscard]] float number(const fj::PerHead& tensor, int head) const;
  [[nodiscard]] SoftmaxState state(const fj::LseRows& lse, RowIndex at) const;
  void deliver(const fj::PerHead& tensor, int head, float value, bool add) const;

  /// Normalises `values`, a sum of value vectors under the weights of `own`, merges it and writes
  /// it. `values` is not read if `own` has seen no key.
  void finish(const RowResult& result, RowIndex at, int width, SoftmaxState own,
              const fj::Rows& values) const;
  [[nodiscard]] float delta(const DeltaCall& call, RowIndex at) const;

 private:
  /// By fj::FloatType.
  std::array<TileKernels::Convert, 5> widen_;
  std::array<TileKernels::Convert, 5> narrow_;
};

/// Has `vector` as each of its rows.
inline fj::Rows repeated(float* vector) { return {vector, 0, 0, 0, fj::FloatType::fp32}; }

std::shared_ptr<const RowOperations> make_row_operations(const TileKernels& kernels,
                                                         std::shared_ptr<ThreadPool> pool);

}  // namespace flashjit::detail::cpu
