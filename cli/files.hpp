#pragma once

#include <optional>
#include <string>
#include <string_view>

#include "host_tensor.hpp"

namespace flashjit::cli {

/// Throws InvalidArgument, with the system's reason, if the file cannot be read.
std::string read_file(const std::string& path);

/// Throws InvalidArgument for a damaged file, naming the tensor where one is at fault.
Tensors read_safetensors(const std::string& path);
/// Whole or not at all.
void write_safetensors(const std::string& path, const Tensors& tensors);

/// Refuses an `output`, named by `flag`, that is the same file as `source`.
void refuse_overwriting(std::string_view flag, const std::string& output,
                        const std::optional<std::string>& source);

}  // namespace flashjit::cli
