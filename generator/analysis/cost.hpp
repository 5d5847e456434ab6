#pragma once

#include <span>
#include <vector>

#include "flashjit/expr.hpp"

namespace flashjit::detail {

/// A mask that costs more gets its table however small the call is.
constexpr int kMostCheapCost = 24;

/// A score function that costs more would be slow to compile once for each of a thread's scores.
constexpr int kMostUnrolledCost = 64;

/// Roughly how many instructions a GPU spends on it for each score, if it is given the `known`
/// parts.
int cost_of(const Expr& expr, std::span<const Expr> known = {});

/// The nodes that it must then compute.
std::vector<Expr> computed_terms(const Expr& expr, std::span<const Expr> known);

}  // namespace flashjit::detail
