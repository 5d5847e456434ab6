#pragma once

#include <string>

#include "host_tensor.hpp"

namespace flashjit::cli {

/// Throws InvalidArgument for a damaged file, naming the tensor where one is at fault. A tensor
/// of a type or a rank that flashjit lacks is no damage: it gets an `obstacle`.
Tensors read_safetensors(const std::string& path);
/// Whole or not at all.
void write_safetensors(const std::string& path, const Tensors& tensors);

}  // namespace flashjit::cli
