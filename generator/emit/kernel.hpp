#pragma once

#include <string>

#include "flashjit/inspect.hpp"
#include "generator/config.hpp"

namespace flashjit::detail {

/// Its entry point has the kernel's name.
KernelSource emit_kernel(const Analysis& analysis, const KernelConfig& config);

/// The kernels of templates/common/rows.cuh and append_slots.cuh, which are the same for every
/// variant.
KernelSource emit_row_kernels();

/// The kernel of templates/common/append.cuh, likewise.
KernelSource emit_append_kernel();

/// Those of templates/common/mask_kernels.cuh. `layout` is as in Algorithm.
KernelSource emit_mask_kernels(const Analysis& analysis, std::string_view layout);

/// The kernel of templates/common/invert_lists.cuh.
KernelSource emit_inverting_kernel(const Variant& variant);

/// Every unit of a plan: one for each configuration, in their order, and then the helpers.
std::vector<KernelSource> emit_units(const Analysis& analysis,
                                     std::span<const KernelConfig> configs);

/// `struct Variant` and its summaries, as the templates use them.
std::string emit_variant(const Analysis& analysis, const KernelSpec& kernel, bool stages_tile);

/// Its members for the score function and, in a backward kernel, the derivative.
std::string emit_score(const Analysis& analysis, const KernelSpec& kernel, bool stages_tile);

/// As much of it as the mask's own kernels use.
std::string emit_mask(const Analysis& analysis);

/// Adds the templates that `text` includes, and theirs. A kernel's key covers no others.
void add_includes(std::string_view text, std::map<std::string, std::string>& headers);

}  // namespace flashjit::detail
