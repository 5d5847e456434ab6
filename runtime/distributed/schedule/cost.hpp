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

}  // namespace flashjit::detail::spreading
