#pragma once

#include <vector>

#include "runtime/distributed/schedule/program.hpp"

namespace flashjit::detail::spreading {

/// What the cost model expects of a program.
struct Prediction {
  std::vector<std::vector<distributed::StepRecord>> steps;  ///< by rank
  std::vector<double> flops;                                ///< by rank
  double seconds = 0;
};

Prediction predict(const SpreadProblem& problem, const Program& program,
                   const distributed::Machine& machine, bool overlap);

/// The problem under the schedule that the options name, or else under the one that is predicted
/// to be fastest over the passes asked for. Refuses what no schedule can take.
SpreadProblem spread(const Variant& variant, const Shape& shape, int ranks,
                     const distributed::Options& options);

}  // namespace flashjit::detail::spreading
