#pragma once

#include "flashjit/expr.hpp"

namespace flashjit::detail {

/// Roughly how many instructions a GPU spends on it for each score.
int cost_of(const Expr& expr);

}  // namespace flashjit::detail
