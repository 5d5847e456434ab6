#pragma once

#include <span>
#include <vector>

#include "flashjit/explanation.hpp"
#include "generator/config.hpp"

namespace flashjit::detail {

/// Where these kernels find each read of the score function, and how they sum its gradient.
std::vector<ReadExplanation> explain_reads(const Analysis& analysis,
                                           std::span<const KernelConfig> kernels);

}  // namespace flashjit::detail
