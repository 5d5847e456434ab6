#pragma once

#include <cstdint>
#include <string>
#include <string_view>

#include "flashjit/expr.hpp"
#include "host_tensor.hpp"

namespace flashjit::cli {

/// The tensor that `--fill NAME=RULE` describes. It has the input's type if that can hold it.
HostTensor tensor_by_rule(const Input& input, std::string_view rule, std::uint64_t seed);

/// Allocates `tensor` and gives it normal values, other ones for each name.
void fill_random(HostTensor& tensor, std::string_view name, std::uint64_t seed);

}  // namespace flashjit::cli
