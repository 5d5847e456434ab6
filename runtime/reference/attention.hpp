#pragma once

#include "runtime/reference/problem.hpp"

namespace flashjit::detail::reference {

/// Attention and its gradients in float64.
Results exact_attention(const Problem& problem, int threads);

/// The same as a plain implementation has it: products summed in fp32, and the result of
/// every step rounded to the output type. With fp8 Q and V the weights are rounded to V's type too.
Results plain_attention(const Problem& problem, int threads);

}  // namespace flashjit::detail::reference
