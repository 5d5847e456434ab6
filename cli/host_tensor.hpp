#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <vector>

#include "support/dtype.hpp"

namespace flashjit::cli {

using detail::is_fp8;

using Extents = std::vector<std::int64_t>;

/// A contiguous tensor that owns its memory. Until `allocate`, it is only a type and a shape.
struct HostTensor {
  DType dtype = fp32;
  Extents shape{};
  std::vector<char> data{};
  /// Why nothing can use this tensor of a file. It is then plain bytes, and an error only if
  /// wanted.
  std::string obstacle{};

  /// The same tensor with its elements at `address`.
  [[nodiscard]] Tensor at(const void* address) const { return {address, dtype, shape}; }
  [[nodiscard]] Tensor view() const { return at(data.data()); }
  [[nodiscard]] std::size_t bytes() const;
  /// Makes room for the elements, all zero.
  void allocate() { data.assign(bytes(), 0); }
};

using Tensors = std::map<std::string, HostTensor>;

HostTensor tensor_of(DType dtype, const Extents& shape, const std::vector<double>& values);
/// Throws the obstacle, if there is one.
void require_usable(const HostTensor& tensor);
bool is_floating(DType dtype);
std::string text_of(const Extents& shape);

}  // namespace flashjit::cli
