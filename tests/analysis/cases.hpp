#pragma once

#include <string>
#include <vector>

#include "generator/analysis/analysis.hpp"

/// Variants whose emitted code is compiled, for the host by the build and for a GPU by a test.
namespace flashjit::testing {

struct EmitCase {
  detail::Analysis analysis;
  /// Every node of all that a kernel evaluates, operands first. The emitted function stores their
  /// values, and then the gradient offset of each of Derivative::by_loads.
  std::vector<Expr> nodes;
};

/// One result for each row of the table of operations that takes such operands.
std::vector<Expr> every_operation_on(const Expr& a, const Expr& b);

/// Score functions come first, then masks.
std::vector<EmitCase> emit_cases();

/// Defines `fj::case_<number>` for each of the first `count` cases.
std::string emit_case_functions(const std::vector<EmitCase>& cases, std::size_t count);

}  // namespace flashjit::testing
