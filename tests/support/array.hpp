#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <vector>

#include "flashjit/engine.hpp"

namespace flashjit::test {

using Extents = std::vector<std::int64_t>;

/// Device memory between two guards. All its bytes start as 0xFF, which is NaN in every float type.
class GuardedBuffer {
 public:
  GuardedBuffer(const Engine& engine, std::size_t bytes);

  [[nodiscard]] Workspace memory() const;
  void upload(const void* host) const;
  void download(void* host) const;
  [[nodiscard]] bool guards_intact() const;
  /// Whether the guards are intact, and the memory between them equals `host`.
  [[nodiscard]] bool holds(const void* host) const;

 private:
  Buffer buffer_;
};

/// A view of guarded device memory and of its copy on the host. Views share both. Reading and
/// writing elements works on the host's copy. A default-constructed array gives absent tensors.
class Array {
 public:
  Array() = default;
  /// Contiguous and poisoned.
  Array(const Engine& engine, DType dtype, const Extents& shape);

  [[nodiscard]] bool given() const { return host_.given(); }
  [[nodiscard]] const Tensor& host() const { return host_; }
  [[nodiscard]] Tensor device() const;
  [[nodiscard]] Extents shape() const;

  [[nodiscard]] Array slice(int axis, std::int64_t start, std::int64_t length) const;
  [[nodiscard]] Array transposed(int axis, int other) const;
  /// Other extents and strides, starting `offset` elements further on.
  [[nodiscard]] Array view(const Extents& shape, const Extents& strides = {},
                           std::int64_t offset = 0) const;

  [[nodiscard]] std::vector<double> values() const;
  void set(const std::vector<double>& values) const;
  /// Each element is a function of its indices.
  void generate(const std::function<double(const Extents&)>& value_at) const;
  void fill(double value) const;
  void fill_normal(std::uint64_t seed, double deviation = 1) const;
  void poison() const;

  /// Copies all the memory under the view to the device.
  void upload() const;
  /// Copies back the view's own elements only, so that `unchanged` sees any write between them.
  void fetch() const;
  /// Whether all the memory under the view equals the host's copy, and its guards are intact.
  [[nodiscard]] bool unchanged() const;

 private:
  struct Storage;
  void copy_elements(const std::vector<unsigned char>& from) const;

  std::shared_ptr<Storage> storage_;
  Tensor host_;
};

/// The greatest distance between corresponding values; infinite if there is a NaN.
double largest_difference(const std::vector<double>& a, const std::vector<double>& b);
double largest_difference(const Array& a, const Array& b);
/// Infinite if there is a NaN.
double largest_magnitude(const Array& array);
bool all_equal(const Array& array, double value);

}  // namespace flashjit::test
