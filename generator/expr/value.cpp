#include "generator/expr/value.hpp"

#include <algorithm>
#include <cmath>
#include <concepts>
#include <limits>

#include "generator/expr/operations.hpp"
#include "support/fail.hpp"

namespace flashjit::detail {
namespace {

using Signed = std::int64_t;
using Unsigned = std::uint64_t;  // wraps

[[noreturn]] void undefined(Op op, ValueType type) {
  fail<InternalError>("'{}' cannot be evaluated on {}", operation(op).name, type_phrase(type));
}

Signed negated(Signed a) { return static_cast<Signed>(-static_cast<Unsigned>(a)); }

Signed floor_remainder(Signed a, Signed b) {
  if (b == 0 || b == -1) return 0;
  const Signed rest = a % b;
  return rest != 0 && (rest < 0) != (b < 0) ? rest + b : rest;
}

Signed floor_quotient(Signed a, Signed b) {
  if (b == 0) return 0;
  if (b == -1) return negated(a);
  return a / b - (a % b != 0 && (a < 0) != (b < 0) ? 1 : 0);
}

template <std::floating_point Real>
Real floor_remainder(Real a, Real b) {
  const Real rest = std::fmod(a, b);
  if (rest == 0) return std::copysign(Real{0}, b);
  return (rest < 0) != (b < 0) ? rest + b : rest;
}

/// Agrees with the remainder, which floor(a / b) does not: 1 // 0.1 is 9.
template <std::floating_point Real>
Real floor_quotient(Real a, Real b) {
  if (b == 0) return a / b;
  const Real rest = std::fmod(a, b);
  const Real nearly = (a - rest) / b - (rest != 0 && (rest < 0) != (b < 0) ? 1.0F : 0.0F);
  if (nearly == 0) return std::copysign(Real{0}, a / b);
  const Real whole = std::floor(nearly);
  return nearly - whole > 0.5F ? whole + 1 : whole;
}

Signed truncated(double a) {
  constexpr double kLimit = 0x1p63;
  if (std::isnan(a)) return 0;
  if (a >= kLimit) return std::numeric_limits<Signed>::max();
  return static_cast<Signed>(std::max(a, -kLimit));
}

Signed on_integers(Op op, Signed a, Signed b) {
  const auto left = static_cast<Unsigned>(a);
  const auto right = static_cast<Unsigned>(b);
  switch (op) {
    case Op::add: return static_cast<Signed>(left + right);
    case Op::subtract: return static_cast<Signed>(left - right);
    case Op::multiply: return static_cast<Signed>(left * right);
    case Op::floor_divide: return floor_quotient(a, b);
    case Op::modulo: return floor_remainder(a, b);
    case Op::negate: return negated(a);
    case Op::abs: return a < 0 ? negated(a) : a;
    case Op::min: return std::min(a, b);
    case Op::max: return std::max(a, b);
    case Op::bit_and: return a & b;
    case Op::bit_or: return a | b;
    case Op::bit_xor: return a ^ b;
    case Op::bit_not: return ~a;
    case Op::shift_left: return static_cast<Signed>(left << std::clamp<Signed>(b, 0, 63));
    case Op::shift_right: return a >> std::clamp<Signed>(b, 0, 63);
    default: undefined(op, ValueType::integer);
  }
}

/// libm's fmin and fmax skip only a quiet NaN; the kernels' skip a signalling one too.
template <class Real>
Real quiet(Real a) {
  return std::isnan(a) ? std::numeric_limits<Real>::quiet_NaN() : a;
}

/// To the nearest number of a type with `digits` bits whose normal numbers lie in [2^least,
/// 2^limit).
template <class Real>
Real rounded(Real a, int digits, int least, int limit) {
  if (!std::isfinite(a) || a == 0) return a;
  const int last_place = std::max(std::ilogb(a), least) - (digits - 1);
  const Real nearest = std::ldexp(std::rint(std::ldexp(a, -last_place)), last_place);
  return std::ilogb(nearest) < limit ? nearest : a * std::numeric_limits<Real>::infinity();
}

template <class Real>
Real on_reals(Op op, Real a, Real b) {
  switch (op) {
    case Op::add: return a + b;
    case Op::subtract: return a - b;
    case Op::multiply: return a * b;
    case Op::floor_divide: return floor_quotient(a, b);
    case Op::modulo: return floor_remainder(a, b);
    case Op::negate: return -a;
    case Op::abs: return std::fabs(a);
    case Op::min: return std::fmin(quiet(a), quiet(b));
    case Op::max: return std::fmax(quiet(a), quiet(b));
    case Op::divide: return a / b;
    case Op::pow: return std::pow(a, b);
    case Op::exp: return std::exp(a);
    case Op::exp2: return std::exp2(a);
    case Op::expm1: return std::expm1(a);
    case Op::log: return std::log(a);
    case Op::log2: return std::log2(a);
    case Op::log10: return std::log10(a);
    case Op::log1p: return std::log1p(a);
    case Op::sqrt: return std::sqrt(a);
    case Op::hypot: return std::hypot(a, b);
    case Op::sinh: return std::sinh(a);
    case Op::cosh: return std::cosh(a);
    case Op::tanh: return std::tanh(a);
    case Op::sin: return std::sin(a);
    case Op::cos: return std::cos(a);
    case Op::erfc: return std::erfc(a);
    case Op::erf: return std::erf(a);
    case Op::floor: return std::floor(a);
    case Op::ceil: return std::ceil(a);
    case Op::round_bf16: return rounded(a, 8, -126, 128);
    case Op::round_fp16: return rounded(a, 11, -14, 16);
    default: undefined(op, ValueType::real);
  }
}

template <class T>
bool compare(Op op, T a, T b) {
  switch (op) {
    case Op::less: return a < b;
    case Op::less_equal: return a <= b;
    case Op::equal: return a == b;
    default: return a != b;
  }
}

Value converted(Value value, ValueType from, ValueType to) {
  const bool real = is_real(from);
  if (to == ValueType::real64) return {0, real ? value.real : static_cast<double>(value.integer)};
  if (to == ValueType::real)
    return {0, real ? static_cast<float>(value.real) : static_cast<float>(value.integer)};
  if (to == ValueType::integer) return {real ? truncated(value.real) : value.integer, 0};
  return {(real ? value.real != 0 : value.integer != 0) ? 1 : 0, 0};
}

}  // namespace

Value apply(const Node& node, std::span<const Value> operands) {
  if (node.op == Op::constant) return {node.integer, node.real};
  if (operands.empty()) undefined(node.op, node.type);
  const Value a = operands.front();
  const Value b = operands.back();
  if (node.op == Op::select) return a.integer != 0 ? operands[1] : b;
  if (node.op == Op::convert) return converted(a, node.operands[0].type(), node.type);
  if (operation(node.op).typing == Typing::comparison) {
    const bool holds = is_real(node.operands[0].type()) ? compare(node.op, a.real, b.real)
                                                        : compare(node.op, a.integer, b.integer);
    return {holds ? 1 : 0, 0};
  }
  if (node.type == ValueType::real64) return {0, on_reals(node.op, a.real, b.real)};
  if (node.type == ValueType::real)
    return {0, on_reals(node.op, static_cast<float>(a.real), static_cast<float>(b.real))};
  const Signed result = on_integers(node.op, a.integer, b.integer);
  return {node.type == ValueType::boolean ? result & 1 : result, 0};
}

}  // namespace flashjit::detail
