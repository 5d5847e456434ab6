#pragma once

#include <string>

#include "flashjit/inspect.hpp"
#include "generator/config.hpp"

namespace flashjit::detail {

/// Its entry points are the kernel's name and, if the mask has summaries, `summarise`.
KernelSource emit_kernel(const Analysis& analysis, const KernelConfig& config);

/// The kernels of templates/common/rows.cuh, which are the same for every variant.
KernelSource emit_row_kernels();

/// The kernel of templates/common/append.cuh, likewise.
KernelSource emit_append_kernel();

/// Every unit of a plan: one for each configuration, in their order, and then the helpers.
std::vector<KernelSource> emit_units(const Analysis& analysis,
                                     std::span<const KernelConfig> configs);

/// `struct Variant` and its summaries, as the templates use them.
std::string emit_variant(const Analysis& analysis, bool with_derivative, bool keys_outer);

}  // namespace flashjit::detail
