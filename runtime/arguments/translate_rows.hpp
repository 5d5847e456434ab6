#pragma once

#include <span>

#include "runtime/backend/device.hpp"

/// As Translator, for the calls that need no plan.
namespace flashjit::detail {

SlotAppendCall translate(const Device& device, const AppendArguments& arguments);

/// `parts` stands for `arguments.parts`, so that the C interface need not allocate.
MergeCall translate(const Device& device, const MergeArguments& arguments,
                    std::span<const Partial> parts);

/// Refuses a number of parts that one merge cannot take.
void check_part_count(std::size_t count);

}  // namespace flashjit::detail
