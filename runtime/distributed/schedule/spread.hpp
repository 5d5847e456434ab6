#pragma once

#include "runtime/distributed/schedule/problem.hpp"

namespace flashjit::detail::spreading {

/// The problem under the schedule that the options name, or else under the one that is predicted
/// to be fastest over the passes asked for. Refuses what no schedule can take.
SpreadProblem spread(const Variant& variant, const Shape& shape, int ranks,
                     const distributed::Options& options);

}  // namespace flashjit::detail::spreading
