#include <algorithm>

#include "flashjit/distributed.hpp"
#include "runtime/arguments/views.hpp"
#include "runtime/backend/device.hpp"
#include "runtime/distributed/detail.hpp"

namespace flashjit::distributed {
namespace {

using detail::fail;

constexpr int kRowAxes = 3;
constexpr int kVectorMultiple = 8;

void check_tensor(std::string_view name, const Tensor& tensor) {
  if (tensor.rank < 1 || tensor.rank > kRowAxes + 1 ||
      (tensor.dtype != fp16 && tensor.dtype != bf16 && tensor.dtype != fp32)) {
    fail("the {} tensor must have 1 to {} axes of fp16, bf16 or fp32", name, kRowAxes + 1);
  }
  if (tensor.num_elements() > 0) detail::check_addressable(name, tensor);
}

void check_shapes(std::span<const TokenRange> tokens, int axis, const Tensor& whole,
                  const Tensor& local) {
  if (axis < 0 || axis >= whole.rank)
    fail("the axis is {}; expected from 0 to {}", axis, whole.rank - 1);
  Tensor expected = whole;
  expected.shape[axis] = 0;
  for (const auto& [begin, end] : tokens) {
    if (begin < 0 || end < begin || end > whole.shape[axis]) {
      fail("the tokens {}:{} do not lie within the whole tensor's {}", begin, end,
           whole.shape[axis]);
    }
    expected.shape[axis] += end - begin;
  }
  const auto shape = [](const Tensor& tensor) {
    return std::span(tensor.shape).first(tensor.rank);
  };
  if (!std::ranges::equal(shape(local), shape(expected))) {
    fail("the local tensor has the shape {}; expected {}", detail::shape_text(local),
         detail::shape_text(expected));
  }
  if (std::ranges::max(shape(whole)) > fj::kMaxLength) {
    fail("the whole tensor has the shape {}; expected no axis above {}", detail::shape_text(whole),
         fj::kMaxLength);
  }
}

/// Whether the last axis can be moved as aligned vectors.
bool has_vectors(const Tensor& tensor, std::size_t alignment) {
  const int last = tensor.rank - 1;
  bool aligned = reinterpret_cast<std::uintptr_t>(tensor.data) % alignment == 0;
  for (int axis = 0; axis < last; ++axis) {
    aligned = aligned && (tensor.shape[axis] == 1 ||
                          tensor.strides[axis] * size_of(tensor.dtype) % alignment == 0);
  }
  return aligned && tensor.strides[last] == 1 && tensor.shape[last] % kVectorMultiple == 0;
}

void copy(detail::Device& device, const Tensor& source, const Tensor& target, Stream stream) {
  if (source.num_elements() == 0) return;
  const bool vectors = source.rank > 2 && source.shape[source.rank - 1] <= fj::kMaxHeads &&
                       has_vectors(source, device.row_alignment()) &&
                       has_vectors(target, device.row_alignment());
  const int outer_axes = source.rank - (vectors ? 1 : 0);
  if (outer_axes > kRowAxes) {
    fail(
        "tensors of four axes need a contiguous last axis, a multiple of {} long and aligned to {} "
        "bytes",
        kVectorMultiple, device.row_alignment());
  }
  // Missing axes come first, with one entry.
  const auto entry = [&](const auto& list, int index, std::int64_t missing) {
    const int axis = index - (kRowAxes - outer_axes);
    return axis >= 0 ? list[axis] : missing;
  };
  const auto rows = [&](const Tensor& tensor) {
    return fj::Rows{tensor.data, entry(tensor.strides, 0, 0), entry(tensor.strides, 1, 0),
                    entry(tensor.strides, 2, 0), detail::float_type(tensor.dtype)};
  };
  const auto extent = [&](int index) { return static_cast<int>(entry(source.shape, index, 1)); };
  const int width = vectors ? static_cast<int>(source.shape[outer_axes]) : 1;
  device.row_operations()->move(
      {{extent(0), extent(1), extent(2), width}, rows(source), rows(target), false}, stream);
}

void copy_tokens(const Engine& engine, std::span<const TokenRange> tokens, int axis,
                 const Tensor& whole, const Tensor& local, bool to_local, Stream stream) {
  check_tensor("whole", whole);
  check_tensor("local", local);
  check_shapes(tokens, axis, whole, local);
  std::int64_t row = 0;
  for (const auto& [begin, end] : tokens) {
    const Tensor there = whole.slice(axis, begin, end - begin);
    const Tensor here = local.slice(axis, row, end - begin);
    copy(*detail::device_of(engine), to_local ? there : here, to_local ? here : there, stream);
    row += end - begin;
  }
}

}  // namespace

void shard(const Engine& engine, std::span<const TokenRange> tokens, int axis, const Tensor& whole,
           const Tensor& local, Stream stream) {
  copy_tokens(engine, tokens, axis, whole, local, true, stream);
}

void unshard(const Engine& engine, std::span<const TokenRange> tokens, int axis,
             const Tensor& local, const Tensor& whole, Stream stream) {
  copy_tokens(engine, tokens, axis, whole, local, false, stream);
}

}  // namespace flashjit::distributed
