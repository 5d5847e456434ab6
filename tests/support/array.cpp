#include "tests/support/array.hpp"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <limits>
#include <utility>

#include "flashjit/check.hpp"
#include "support/environment.hpp"

namespace flashjit::test {
namespace {

using Bytes = std::vector<unsigned char>;

constexpr unsigned char kPoison = 0xFF;

/// A checker of memory accesses sees more without them.
std::size_t guard_bytes() {
  static const std::size_t bytes = detail::environment("FLASHJIT_TEST_GUARDS") == "0" ? 0 : 4096;
  return bytes;
}

Bytes poisoned(std::size_t size) {
  Bytes bytes(size);
  if (size > 0) std::memset(bytes.data(), kPoison, size);
  return bytes;
}

/// Copies the elements of `view`'s axes from `axis` on, between two memories of its layout.
void copy_axes(const Tensor& view, int axis, const unsigned char* from, unsigned char* to) {
  const auto element = static_cast<std::int64_t>(size_of(view.dtype));
  if (axis == view.rank) {
    std::memcpy(to, from, element);
  } else if (axis == view.rank - 1 && view.strides[axis] == 1) {
    std::memcpy(to, from, element * view.shape[axis]);
  } else {
    const std::int64_t step = view.strides[axis] * element;
    for (std::int64_t i = 0; i < view.shape[axis]; ++i) {
      copy_axes(view, axis + 1, from + i * step, to + i * step);
    }
  }
}

}  // namespace

GuardedBuffer::GuardedBuffer(const Engine& engine, std::size_t bytes)
    : buffer_(engine.allocate(bytes + 2 * guard_bytes())) {
  static const Bytes poison = poisoned(1 << 22);
  for (std::size_t done = 0; done < buffer_.bytes(); done += poison.size()) {
    buffer_.upload(poison.data(), std::min(poison.size(), buffer_.bytes() - done), done);
  }
}

Workspace GuardedBuffer::memory() const {
  return {static_cast<char*>(buffer_.data()) + guard_bytes(), buffer_.bytes() - 2 * guard_bytes()};
}

void GuardedBuffer::upload(const void* host) const {
  if (memory().bytes > 0) buffer_.upload(host, memory().bytes, guard_bytes());
}

void GuardedBuffer::download(void* host) const {
  if (memory().bytes > 0) buffer_.download(host, memory().bytes, guard_bytes());
}

bool GuardedBuffer::guards_intact() const {
  Bytes guards(2 * guard_bytes());
  buffer_.download(guards.data(), guard_bytes());
  buffer_.download(guards.data() + guard_bytes(), guard_bytes(), buffer_.bytes() - guard_bytes());
  return guards == poisoned(guards.size());
}

bool GuardedBuffer::holds(const void* host) const {
  Bytes all(buffer_.bytes());
  buffer_.download(all.data(), all.size());
  const std::size_t bytes = memory().bytes;
  static const Bytes guard = poisoned(guard_bytes());
  return std::equal(guard.begin(), guard.end(), all.data()) &&
         std::equal(guard.begin(), guard.end(), all.data() + guard_bytes() + bytes) &&
         (bytes == 0 || std::memcmp(all.data() + guard_bytes(), host, bytes) == 0);
}

struct Array::Storage {
  Bytes host;
  GuardedBuffer device;

  [[nodiscard]] std::ptrdiff_t offset_of(const Tensor& view) const {
    return static_cast<const unsigned char*>(view.data) - host.data();
  }
  [[nodiscard]] Bytes downloaded() const {
    Bytes bytes(host.size());
    device.download(bytes.data());
    return bytes;
  }
};

Array::Array(const Engine& engine, DType dtype, const Extents& shape)
    : host_(nullptr, dtype, shape) {
  const std::size_t bytes = host_.num_elements() * size_of(dtype);
  storage_ = std::make_shared<Storage>(Storage{poisoned(bytes), {engine, bytes}});
  host_.data = storage_->host.data();
}

Tensor Array::device() const {
  if (!given()) return {};
  Tensor tensor = host_;
  tensor.data = static_cast<char*>(storage_->device.memory().data) + storage_->offset_of(host_);
  return tensor;
}

Extents Array::shape() const { return {host_.shape.begin(), host_.shape.begin() + host_.rank}; }

Array Array::slice(int axis, std::int64_t start, std::int64_t length) const {
  Array part = *this;
  if (given()) part.host_ = host_.slice(axis, start, length);
  return part;
}

Array Array::transposed(int axis, int other) const {
  Array turned = *this;
  std::swap(turned.host_.shape[axis], turned.host_.shape[other]);
  std::swap(turned.host_.strides[axis], turned.host_.strides[other]);
  return turned;
}

Array Array::view(const Extents& shape, const Extents& strides, std::int64_t offset) const {
  Array other = *this;
  const char* start = static_cast<char*>(host_.data) + offset * size_of(host_.dtype);
  other.host_ = Tensor(start, host_.dtype, shape, strides);
  return other;
}

std::vector<double> Array::values() const { return check::read(host_); }

void Array::set(const std::vector<double>& values) const { check::write(values, host_); }

void Array::generate(const std::function<double(const Extents&)>& value_at) const {
  std::vector<double> values(host_.num_elements());
  Extents index(host_.rank);
  for (double& value : values) {
    value = value_at(index);
    for (int axis = host_.rank - 1; axis >= 0 && ++index[axis] == host_.shape[axis]; --axis) {
      index[axis] = 0;
    }
  }
  set(values);
}

void Array::fill(double value) const { set(std::vector<double>(host_.num_elements(), value)); }

void Array::fill_normal(std::uint64_t seed, double deviation) const {
  check::fill_normal(host_, seed, deviation);
}

void Array::copy_elements(const Bytes& from) const {
  if (host_.num_elements() == 0) return;
  const std::ptrdiff_t start = storage_->offset_of(host_);
  copy_axes(host_, 0, from.data() + start, storage_->host.data() + start);
}

void Array::poison() const {
  if (given()) copy_elements(poisoned(storage_->host.size()));
}

void Array::upload() const {
  if (given()) storage_->device.upload(storage_->host.data());
}

void Array::fetch() const {
  if (given()) copy_elements(storage_->downloaded());
}

bool Array::unchanged() const { return !given() || storage_->device.holds(storage_->host.data()); }

double largest_difference(const std::vector<double>& a, const std::vector<double>& b) {
  constexpr double kInfinity = std::numeric_limits<double>::infinity();
  if (a.size() != b.size()) return kInfinity;
  double largest = 0;
  for (std::size_t i = 0; i < a.size(); ++i) {
    if (a[i] == b[i]) continue;
    if (std::isnan(a[i] - b[i])) return kInfinity;
    largest = std::max(largest, std::abs(a[i] - b[i]));
  }
  return largest;
}

double largest_difference(const Array& a, const Array& b) {
  return largest_difference(a.values(), b.values());
}

double largest_magnitude(const Array& array) {
  const std::vector<double> values = array.values();
  return largest_difference(values, std::vector<double>(values.size()));
}

bool all_equal(const Array& array, double value) {
  return std::ranges::count(array.values(), value) == array.host().num_elements();
}

}  // namespace flashjit::test
