#pragma once

#include <vector>

#include "runtime/distributed/schedule/program.hpp"

namespace flashjit::distributed::detail {

/// What the cost model expects of a program.
struct Prediction {
  std::vector<std::vector<StepRecord>> steps;  ///< by rank
  std::vector<double> flops;                   ///< by rank
  double seconds = 0;
};

Prediction predict(const Problem& problem, const Program& program, const Machine& machine,
                   bool overlap);

}  // namespace flashjit::distributed::detail
