#include "host_tensor.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include "flags.hpp"
#include "flashjit/check.hpp"

namespace flashjit::cli {

std::size_t HostTensor::bytes() const {
  constexpr std::int64_t kMaxElements = std::int64_t{1} << 48;
  const std::int64_t count = at(nullptr).num_elements();
  if (count > kMaxElements) fail("a tensor of shape {} is too large", text_of(shape));
  return count * size_of(dtype);
}

HostTensor tensor_of(DType dtype, const Extents& shape, const std::vector<double>& values) {
  HostTensor tensor{dtype, shape};
  tensor.allocate();
  check::write(values, tensor.view());
  return tensor;
}

void require_usable(const HostTensor& tensor) {
  if (!tensor.obstacle.empty()) fail("cannot use --input: {}", tensor.obstacle);
}

bool is_floating(DType dtype) {
  return dtype == fp16 || dtype == bf16 || dtype == fp32 || dtype == DType::fp64 || is_fp8(dtype);
}

std::string text_of(const Extents& shape) { return fmt::format("[{}]", fmt::join(shape, ", ")); }

}  // namespace flashjit::cli
