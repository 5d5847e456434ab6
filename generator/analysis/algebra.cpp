#include "generator/analysis/algebra.hpp"

namespace flashjit::detail {
namespace {

/// Whether the integer `x` is `base` moved one way: by `step` with an amount that is never
/// negative, or by `extremum` with anything.
bool moved_from(Ranges& ranges, const Expr& x, const Expr& base, Op step, Op extremum) {
  const Node& node = node_of(x);
  if (node.op == extremum) return same(node.operands[0], base) || same(node.operands[1], base);
  return node.op == step && same(node.operands[0], base) && ranges(node.operands[1]).min >= 0 &&
         !ranges(x).wraps;
}

/// True only if a <= b in every call.
bool never_above(Ranges& ranges, const Expr& a, const Expr& b) {
  if (a.type() != ValueType::integer) return false;
  return ranges(a).max <= ranges(b).min || moved_from(ranges, b, a, Op::add, Op::max) ||
         moved_from(ranges, a, b, Op::subtract, Op::min);
}

}  // namespace

std::optional<std::int64_t> integer_constant(const Expr& expr) {
  const Node& node = node_of(expr);
  if (node.op != Op::constant || is_real(node.type)) return std::nullopt;
  return node.integer;
}

bool is_true(const Expr& expr) {
  return expr.type() == ValueType::boolean && integer_constant(expr) == 1;
}

bool is_false(const Expr& expr) {
  return expr.type() == ValueType::boolean && integer_constant(expr) == 0;
}

Expr choose(const Expr& condition, const Expr& then, const Expr& otherwise) {
  if (is_true(condition) || same(then, otherwise)) return then;
  if (is_false(condition)) return otherwise;
  if (is_true(then)) return either(condition, otherwise);
  if (is_false(then)) return both(negation(condition), otherwise);
  if (is_true(otherwise)) return either(negation(condition), then);
  if (is_false(otherwise)) return both(condition, then);
  return make(Op::select, {condition, then, otherwise});
}

bool is_converted_integer(const Expr& real) {
  return node_of(real).op == Op::convert && !is_real(node_of(real).operands[0].type());
}

Expr is_nan(const Expr& real) {
  if (is_converted_integer(real)) return false;
  return make(Op::not_equal, {real, real});
}

Expr least(Ranges& ranges, const Expr& a, const Expr& b) {
  if (a.type() == ValueType::boolean) return both(a, b);
  if (never_above(ranges, a, b)) return a;
  if (never_above(ranges, b, a)) return b;
  return make(Op::min, {a, b});
}

Expr greatest(Ranges& ranges, const Expr& a, const Expr& b) {
  if (a.type() == ValueType::boolean) return either(a, b);
  if (never_above(ranges, b, a)) return a;
  if (never_above(ranges, a, b)) return b;
  return make(Op::max, {a, b});
}

Expr clamped(Ranges& ranges, const Expr& value, std::int64_t magnitude) {
  return least(ranges, greatest(ranges, value, -magnitude), magnitude);
}

Expr ordered(Ranges& ranges, Op op, const Expr& a, const Expr& b) {
  if (a.type() == ValueType::integer) {
    const bool strict = op == Op::less;
    const Range left = ranges(a);
    const Range right = ranges(b);
    if (same(a, b)) return !strict;
    if (strict ? left.max < right.min : left.max <= right.min) return true;
    if (strict ? left.min >= right.max : left.min > right.max) return false;
  }
  return make(op, {a, b});
}

}  // namespace flashjit::detail
