#include "runtime/arguments/views.hpp"

#include <algorithm>
#include <array>
#include <span>
#include <utility>

#include "support/fail.hpp"

namespace flashjit::detail {
namespace {

// TMA takes strides below 2^40 bytes.
constexpr std::int64_t kMaxStride = (std::int64_t{1} << 38) - 1;
constexpr int kNoAxis = -1;

/// Which axes of a tensor hold the batch, the rows and the heads.
struct AxisOrder {
  int rank;
  int batch, rows, heads;
  std::string_view names;
};

// Both in the order of Layout.
constexpr std::array<AxisOrder, 3> kVectorAxes{{
    {4, 0, 1, 2, "[batch, seq, head, dim]"},
    {4, 0, 2, 1, "[batch, head, seq, dim]"},
    {3, kNoAxis, 0, 1, "[token, head, dim]"},
}};
constexpr std::array<AxisOrder, 3> kNumberAxes{{
    {3, 0, 2, 1, "[batch, head, q]"},
    {3, 0, 2, 1, "[batch, head, q]"},
    {2, kNoAxis, 1, 0, "[head, token]"},
}};

std::string list_text(std::span<const std::int64_t> numbers, int count) {
  std::string text = "[";
  for (int i = 0; i < count; ++i) text += fmt::format("{}{}", i == 0 ? "" : ", ", numbers[i]);
  return text + "]";
}

void check_shape(std::string_view name, const Tensor& tensor, const AxisOrder& axes,
                 Extents extents, int width) {
  std::array<std::int64_t, 4> expected{};
  expected[axes.rank - 1] = width;
  if (axes.batch != kNoAxis) expected[axes.batch] = extents.batch;
  expected[axes.rows] = extents.rows;
  expected[axes.heads] = extents.heads;
  bool equal = tensor.rank == axes.rank;
  for (int axis = 0; axis < axes.rank; ++axis) equal &= tensor.shape[axis] == expected[axis];
  if (!equal) {
    fail("{} has the shape {}; expected {}, that is {}", name, shape_text(tensor),
         list_text(expected, axes.rank), axes.names);
  }
}

bool is_empty(Extents extents) {
  return extents.batch == 0 || extents.rows == 0 || extents.heads == 0;
}

fj::Rows view_of(const Tensor& tensor, const AxisOrder& axes, int width) {
  const auto stride = [&](int axis) -> fj::i64 {
    if (axis == kNoAxis) return 0;
    return tensor.shape[axis] > 1 ? tensor.strides[axis] : width;
  };
  return {tensor.data, stride(axes.batch), stride(axes.rows), stride(axes.heads),
          float_type(tensor.dtype)};
}

fj::Rows empty_view(void* placeholder, const Tensor& tensor, const AxisOrder& axes, int width) {
  return {placeholder, axes.batch == kNoAxis ? 0 : width, width, width, float_type(tensor.dtype)};
}

// Each axis must step over all that the axes with smaller strides cover.
void check_no_overlap(std::string_view name, const Tensor& tensor, const fj::Rows& view,
                      Extents extents, int width) {
  using Axis = std::pair<std::int64_t, std::int64_t>;
  std::array<Axis, 3> axes{{{view.head_stride, extents.heads},
                            {view.row_stride, extents.rows},
                            {view.batch_stride, extents.batch}}};
  if (axes[0] > axes[1]) std::swap(axes[0], axes[1]);
  if (axes[1] > axes[2]) std::swap(axes[1], axes[2]);
  if (axes[0] > axes[1]) std::swap(axes[0], axes[1]);
  double covered = width;  // exact wherever it could equal a stride, and safe from overflow
  for (const auto& [stride, size] : axes) {
    if (size == 1) continue;
    if (static_cast<double>(stride) < covered) {
      fail(
          "{} is written, but its strides {} make elements of its shape {} overlap; expected a "
          "place for each",
          name, strides_text(tensor), shape_text(tensor));
    }
    covered += static_cast<double>(stride) * static_cast<double>(size - 1);
  }
}

void check_rows(std::string_view name, const Tensor& tensor, const fj::Rows& view,
                std::size_t alignment) {
  if (tensor.strides[tensor.rank - 1] != 1) {
    fail("{} has the strides {}; expected the last to be 1", name, strides_text(tensor));
  }
  if (const std::size_t past = reinterpret_cast<std::uintptr_t>(tensor.data) & (alignment - 1)) {
    fail("{} starts {} bytes past a multiple of {}; expected an alignment of {} bytes", name, past,
         alignment, alignment);
  }
  const std::size_t element = size_of(tensor.dtype);
  const auto steps =
      static_cast<std::size_t>(view.batch_stride | view.row_stride | view.head_stride);
  if ((steps * element & (alignment - 1)) != 0) {
    fail(
        "{} has the strides {}; expected all but the last to be multiples of {}, for an alignment "
        "of {} bytes",
        name, strides_text(tensor), alignment / element, alignment);
  }
}

}  // namespace

fj::FloatType float_type(DType dtype) {
  switch (dtype) {
    case fp16: return fj::FloatType::fp16;
    case bf16: return fj::FloatType::bf16;
    case e4m3: return fj::FloatType::e4m3;
    case e5m2: return fj::FloatType::e5m2;
    default: return fj::FloatType::fp32;
  }
}

std::string shape_text(const Tensor& tensor) {
  return list_text(tensor.shape, std::min(tensor.rank, Tensor::kMaxRank));
}

std::string strides_text(const Tensor& tensor) { return list_text(tensor.strides, tensor.rank); }

void check_type(std::string_view name, const Tensor& tensor, DType first, DType second,
                std::string_view reason) {
  if (tensor.given() && (tensor.dtype == first || tensor.dtype == second)) return;
  std::string expected(name_of(first));
  if (second != first) expected += fmt::format(" or {}", name_of(second));
  if (!tensor.given()) fail("{} is missing; expected a tensor of {}{}", name, expected, reason);
  fail("{} has the type {}; expected {}{}", name, name_of(tensor.dtype), expected, reason);
}

void Views::check_memory(std::string_view name, const Tensor& tensor) const {
  check_addressable(name, tensor);
  if (device_ != nullptr) device_->check_residence(name, tensor.data);
}

void check_addressable(std::string_view name, const Tensor& tensor) {
  if (tensor.data == nullptr) {
    fail("{} has the shape {} but null data; expected memory on the plan's device", name,
         shape_text(tensor));
  }
  const std::size_t element = size_of(tensor.dtype);
  if ((reinterpret_cast<std::uintptr_t>(tensor.data) & (element - 1)) != 0) {
    fail("{} is not aligned to its elements; expected an alignment of {} bytes", name, element);
  }
  for (int axis = 0; axis < tensor.rank; ++axis) {
    const std::int64_t stride = tensor.strides[axis];
    if (tensor.shape[axis] > 1 && (stride < 0 || stride > kMaxStride)) {
      fail("{} has the strides {}; expected each to be from 0 to {}", name, strides_text(tensor),
           kMaxStride);
    }
  }
}

void check_contiguous(std::string_view name, const Tensor& tensor) {
  std::int64_t step = 1;
  for (int axis = tensor.rank - 1; axis >= 0; --axis) {
    if (tensor.shape[axis] > 1 && tensor.strides[axis] != step) {
      fail("{} has the strides {}; expected it to be contiguous", name, strides_text(tensor));
    }
    step *= tensor.shape[axis];
  }
}

void refuse_if_given(std::string_view name, const Tensor& tensor, std::string_view reason) {
  if (tensor.given()) fail("{} is given, but {}; expected it to be left out", name, reason);
}

const int* Views::boundaries(std::string_view name, const Tensor& tensor) const {
  check_type(name, tensor, DType::int32, DType::int32, ", as the layout is thd");
  if (tensor.rank != 1 || tensor.shape[0] < 1 || tensor.shape[0] - 1 > fj::kMaxLength) {
    fail("{} has the shape {}; expected [sequences + 1], with at most {} sequences", name,
         shape_text(tensor), fj::kMaxLength);
  }
  check_memory(name, tensor);
  check_contiguous(name, tensor);
  return static_cast<const int*>(tensor.data);
}

// Views of one buffer may interleave, so only the plainest aliasing can be told from them.
void check_apart(Named written, std::initializer_list<Named> others, const void* placeholder) {
  if (written.view.data == placeholder) return;
  for (const Named& other : others) {
    if (other.view.data == written.view.data) {
      fail("{} starts at the same address as {}; expected memory of its own", written.name,
           other.name);
    }
  }
}

void check_same_or_apart(Named previous, Named result, const void* placeholder) {
  const fj::Rows& a = previous.view;
  const fj::Rows& b = result.view;
  if (a.data != b.data || a.data == placeholder) return;
  if (a.type != b.type || a.batch_stride != b.batch_stride || a.row_stride != b.row_stride ||
      a.head_stride != b.head_stride) {
    fail(
        "{} starts at the same address as {}, with another type or other strides; expected the "
        "same tensor, or memory of its own",
        previous.name, result.name);
  }
}

fj::Rows contiguous(void* data, std::int64_t rows, std::int64_t heads, int width, DType dtype) {
  return {data, rows * heads * width, heads * width, width, float_type(dtype)};
}

Extents Views::extents_of(std::string_view name, const Tensor& tensor) const {
  const AxisOrder& axes = kVectorAxes[static_cast<std::size_t>(layout_)];
  if (tensor.rank != axes.rank) {
    fail("{} has the shape {}; expected {} axes, {}, for the layout {}", name, shape_text(tensor),
         axes.rank, axes.names, name_of(layout_));
  }
  const Extents extents{packed() ? 1 : tensor.shape[axes.batch], tensor.shape[axes.rows],
                        tensor.shape[axes.heads]};
  if (std::min(extents.batch, extents.rows) < 0 ||
      std::max(extents.batch, extents.rows) > fj::kMaxLength) {
    fail("{} has the shape {}, that is {}; expected a batch size and a length from 0 to {}", name,
         shape_text(tensor), axes.names, fj::kMaxLength);
  }
  if (extents.heads < 1 || extents.heads > fj::kMaxHeads) {
    fail("{} has the shape {}, that is {}; expected from 1 to {} heads", name, shape_text(tensor),
         axes.names, fj::kMaxHeads);
  }
  return extents;
}

fj::Rows Views::vectors(std::string_view name, const Tensor& tensor, Extents extents, int width,
                        Access access) const {
  const AxisOrder& axes = kVectorAxes[static_cast<std::size_t>(layout_)];
  check_shape(name, tensor, axes, extents, width);
  if (is_empty(extents)) return empty_view(placeholder_, tensor, axes, width);
  check_memory(name, tensor);
  const fj::Rows view = view_of(tensor, axes, width);
  check_rows(name, tensor, view, row_alignment_);
  if (access == Access::write) check_no_overlap(name, tensor, view, extents, width);
  return view;
}

fj::Rows Views::columns(std::string_view name, const Tensor& tensor, Extents extents, int width,
                        std::int64_t& column_stride) const {
  const AxisOrder& axes = kVectorAxes[static_cast<std::size_t>(layout_)];
  check_shape(name, tensor, axes, extents, width);
  column_stride = is_empty(extents) ? 1 : tensor.strides[axes.rank - 1];
  if (column_stride == 1) return vectors(name, tensor, extents, width, Access::read);
  check_memory(name, tensor);
  if (extents.rows > 1 && tensor.strides[axes.rows] != 1) {
    fail("{} has the strides {}, for {}; expected the last, or that between keys, to be 1", name,
         strides_text(tensor), axes.names);
  }
  fj::Rows view = view_of(tensor, axes, width);
  view.row_stride = 1;
  return view;
}

fj::Rows Views::numbers(std::string_view name, const Tensor& tensor, Extents extents,
                        Access access) const {
  const AxisOrder& axes = kNumberAxes[static_cast<std::size_t>(layout_)];
  check_type(name, tensor, fp32, fp32);
  check_shape(name, tensor, axes, extents, 1);
  if (is_empty(extents)) return empty_view(placeholder_, tensor, axes, 1);
  check_memory(name, tensor);
  const fj::Rows view = view_of(tensor, axes, 1);
  if (access == Access::write) check_no_overlap(name, tensor, view, extents, 1);
  return view;
}

}  // namespace flashjit::detail
