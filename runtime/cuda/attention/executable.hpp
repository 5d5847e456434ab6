#pragma once

#include <memory>

#include "runtime/backend/device.hpp"
#include "runtime/cuda/gpu.hpp"

namespace flashjit::detail {

/// Configures, emits and loads the kernels of one plan.
std::shared_ptr<const Executable> compile_attention(const std::shared_ptr<Gpu>& gpu,
                                                    const Analysis& analysis, const Shape& shape,
                                                    const PlanOptions& options);

std::shared_ptr<const RowOperations> compile_row_operations(const std::shared_ptr<Gpu>& gpu);

}  // namespace flashjit::detail
