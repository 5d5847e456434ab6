#pragma once

#include "flashjit/expr.hpp"

namespace flashjit::detail {

/// A mask that costs more gets its table however small the call is.
constexpr int kMostCheapCost = 24;

/// Roughly how many instructions a GPU spends on it for each score.
int cost_of(const Expr& expr);

}  // namespace flashjit::detail
