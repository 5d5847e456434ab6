// The examples' stand-in for a program's own tensors: flashjit needs only the `Tensor` view.
#pragma once

#include <flashjit/check.hpp>
#include <flashjit/flashjit.hpp>

#include <vector>

class Array {
 public:
  Array(const flashjit::Engine& engine, flashjit::DType dtype, std::vector<std::int64_t> shape)
      : dtype_(dtype), shape_(std::move(shape)) {
    host_.resize(view(nullptr).num_elements() * flashjit::size_of(dtype));
    memory_ = engine.allocate(host_.size());
    upload();
  }

  /// On the engine's device.
  [[nodiscard]] flashjit::Tensor tensor() const { return view(memory_.data()); }
  /// A fresh copy in host memory.
  flashjit::Tensor host() {
    memory_.download(host_.data(), host_.size());
    return view(host_.data());
  }
  std::vector<double> values() { return flashjit::check::read(host()); }

  void assign(const std::vector<double>& values) {
    flashjit::check::write(values, view(host_.data()));
    upload();
  }
  void fill(double value) { assign(std::vector<double>(tensor().num_elements(), value)); }
  void randomise(std::uint64_t seed) {
    flashjit::check::fill_normal(view(host_.data()), seed);
    upload();
  }

 private:
  [[nodiscard]] flashjit::Tensor view(const void* data) const { return {data, dtype_, shape_}; }
  void upload() { memory_.upload(host_.data(), host_.size()); }

  flashjit::DType dtype_;
  std::vector<std::int64_t> shape_;
  std::vector<char> host_;
  flashjit::Buffer memory_;
};
