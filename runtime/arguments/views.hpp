#pragma once

#include <cstddef>
#include <cstdint>
#include <initializer_list>
#include <string>
#include <string_view>

#include "flashjit/tensor.hpp"
#include "runtime/backend/device.hpp"

/// The checks of single tensors. Each refusal begins with the tensor's name.
namespace flashjit::detail {

enum class Access : std::uint8_t { read, write };

/// The axes of a tensor of vectors, whatever their order in memory. Packed tensors have batch 1.
struct Extents {
  std::int64_t batch, rows, heads;
};

/// Turns tensors of one layout on one device into the back ends' views of them.
class Views {
 public:
  /// For tensors in host memory that no back end reads.
  Views() = default;
  /// `device` must outlive it.
  Views(Layout layout, std::size_t row_alignment, const Device& device)
      : layout_(layout),
        row_alignment_(row_alignment),
        device_(&device),
        placeholder_(device.placeholder()) {}

  [[nodiscard]] Layout layout() const { return layout_; }
  [[nodiscard]] bool packed() const { return layout_ == Layout::thd; }
  /// Stands in for the data of an empty tensor, so that it still counts as given.
  [[nodiscard]] void* placeholder() const { return placeholder_; }

  [[nodiscard]] Extents extents_of(std::string_view name, const Tensor& tensor) const;

  /// q, k, v, out and their gradients, whose type the caller has checked. An axis of size 1 gets
  /// the stride `width`; the batch stride of a packed tensor is 0.
  [[nodiscard]] fj::Rows vectors(std::string_view name, const Tensor& tensor, Extents extents,
                                 int width, Access access) const;
  /// As `vectors`, for a tensor that is only read and may also be column-major, in which case it
  /// needs no alignment.
  [[nodiscard]] fj::Rows columns(std::string_view name, const Tensor& tensor, Extents extents,
                                 int width, std::int64_t& column_stride) const;
  /// The log-sum-exp and its kin.
  [[nodiscard]] fj::Rows numbers(std::string_view name, const Tensor& tensor, Extents extents,
                                 Access access) const;
  /// Checks a cu_seqlens tensor, but not what it holds.
  [[nodiscard]] const int* boundaries(std::string_view name, const Tensor& tensor) const;
  /// check_addressable, and that it lies on the device.
  void check_memory(std::string_view name, const Tensor& tensor) const;

 private:
  Layout layout_ = Layout::bshd;
  std::size_t row_alignment_ = 1;
  const Device* device_ = nullptr;
  void* placeholder_ = nullptr;
};

fj::FloatType float_type(DType dtype);

/// "[2, 128, 8]"
std::string shape_text(const Tensor& tensor);
std::string strides_text(const Tensor& tensor);

/// A made-up view of [batch][row][head] vectors with no gaps.
fj::Rows contiguous(void* data, std::int64_t rows, std::int64_t heads, int width, DType dtype);

void refuse_if_given(std::string_view name, const Tensor& tensor, std::string_view reason);

/// Refuses a tensor that is not given, or is of neither type. `reason` ends the message.
void check_type(std::string_view name, const Tensor& tensor, DType first, DType second,
                std::string_view reason = {});

/// For a tensor with elements: data that is there and aligned to them, and no negative stride.
void check_addressable(std::string_view name, const Tensor& tensor);

/// Refuses a tensor with elements unless they are contiguous, last axis fastest.
void check_contiguous(std::string_view name, const Tensor& tensor);

struct Named {
  std::string_view name;
  const fj::Rows& view;
};

/// Refuses a tensor that is written and starts where another does, unless it is empty.
void check_apart(Named written, std::initializer_list<Named> others, const void* placeholder);

/// For a result that may replace an earlier one: refuses another view from the same address.
void check_same_or_apart(Named previous, Named result, const void* placeholder);

}  // namespace flashjit::detail
