#pragma once

#include "flashjit/tensor.hpp"

namespace flashjit::detail {

constexpr bool is_fp8(DType dtype) { return dtype == e4m3 || dtype == e5m2; }

}  // namespace flashjit::detail
