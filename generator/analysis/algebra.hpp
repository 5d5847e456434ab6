#pragma once

#include <cstdint>
#include <optional>

#include "generator/analysis/ranges.hpp"
#include "generator/expr/node.hpp"

/// Builders that leave out what cannot matter, to keep derived graphs small.
namespace flashjit::detail {

/// The value of an integer or boolean constant.
std::optional<std::int64_t> integer_constant(const Expr& expr);
bool is_true(const Expr& expr);
bool is_false(const Expr& expr);

inline Expr both(const Expr& a, const Expr& b) { return make(Op::bit_and, {a, b}); }
inline Expr either(const Expr& a, const Expr& b) { return make(Op::bit_or, {a, b}); }
inline Expr negation(const Expr& condition) { return make(Op::bit_not, {condition}); }
Expr choose(const Expr& condition, const Expr& then, const Expr& otherwise);
/// Such a real is always finite.
bool is_converted_integer(const Expr& real);
Expr is_nan(const Expr& real);

/// For a type's own order; among truth values false comes first.
Expr least(Ranges& ranges, const Expr& a, const Expr& b);
Expr greatest(Ranges& ranges, const Expr& a, const Expr& b);
Expr clamped(Ranges& ranges, const Expr& value, std::int64_t magnitude);
/// `op` is Op::less or Op::less_equal.
Expr ordered(Ranges& ranges, Op op, const Expr& a, const Expr& b);

}  // namespace flashjit::detail
