#pragma once

#include <span>

#include "generator/analysis/ranges.hpp"
#include "generator/expr/node.hpp"

/// Interval arithmetic whose bounds are themselves expressions.
namespace flashjit::detail {

/// Encloses the values that an expression takes on a box. For a truth value, `min` is "true
/// everywhere" and `max` is "perhaps true somewhere".
struct Interval {
  Expr min;
  Expr max;
  /// Reals only: where this holds the bounds mean nothing, and the value may be NaN.
  Expr unknown = false;

  [[nodiscard]] bool is_point() const { return same(min, max); }
};

/// The interval of an expression that has one value on the whole box.
Interval point_interval(const Expr& value);
/// What is known of `expr` without looking at the box.
Interval static_interval(Ranges& ranges, const Expr& expr);
/// The interval of `expr`, which is neither a leaf nor a load, from those of its operands.
Interval operation_interval(Ranges& ranges, const Expr& expr, std::span<const Interval> operands);

}  // namespace flashjit::detail
