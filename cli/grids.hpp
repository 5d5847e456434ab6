#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "problem_flags.hpp"

namespace flashjit::cli {

struct BenchCase {
  std::string name;
  ProblemFlags flags;
};

/// The cases of the grid that `grid` names. Each starts from `base`, which may choose the types,
/// the passes, the page size and the kernels but nothing that a grid decides.
std::vector<BenchCase> grid_cases(std::string_view grid, const ProblemFlags& base);

}  // namespace flashjit::cli
