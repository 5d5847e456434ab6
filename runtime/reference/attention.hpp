#pragma once

#include "runtime/reference/problem.hpp"
#include "support/thread_pool.hpp"

namespace flashjit::detail::reference {

struct Exact {
  Results values;
  Results variances;  ///< of a flash kernel's rounding errors; see noise.hpp
};

/// Attention and its gradients in float64.
Exact exact_attention(const Problem& problem, ThreadPool& pool);

/// The same as a plain implementation has it: products summed in fp32, and the result of
/// every step rounded to the output type. With fp8 Q and V the weights are rounded to V's type too.
Results plain_attention(const Problem& problem, ThreadPool& pool);

}  // namespace flashjit::detail::reference
