#include "flashjit/expr.hpp"

#include <cmath>
#include <limits>

#include "generator/expr/names.hpp"
#include "generator/expr/operations.hpp"
#include "support/dtype.hpp"
#include "support/fail.hpp"
#include "templates/common/problem.cuh"

namespace flashjit {
namespace {

using detail::fail;
using detail::make;
using detail::Node;
using detail::Op;
using detail::require_truth;

Expr constant_node(ValueType type, std::int64_t integer, float real) {
  Node node;
  node.type = type;
  node.integer = integer;
  node.real = real;
  return detail::intern(std::move(node));
}

bool overflows_fp32(double value) {
  return std::isfinite(value) && std::isinf(static_cast<float>(value));
}

ValueType type_of_element(DType dtype) {
  if (dtype == DType::boolean) return ValueType::boolean;
  return dtype < DType::fp16 ? ValueType::integer : ValueType::real;
}

/// The fallback in the scalar's own type, so that `30` and `30.0` make the same node.
Number checked_fallback(const std::string& name, ValueType type, const Number& fallback) {
  const double value = std::visit([](auto x) { return static_cast<double>(x); }, fallback);
  if (type == ValueType::real) {
    if (std::isnan(value) || overflows_fp32(value)) {
      fail("the default of the scalar '{}' is {}; expected a number that fits fp32", name, value);
    }
    return value;
  }
  using Limits = std::numeric_limits<std::int32_t>;
  if (value != std::floor(value) || value < Limits::min() || value > Limits::max()) {
    fail("the default of the integer scalar '{}' is {}; expected a whole number that fits 32 bits",
         name, value);
  }
  return static_cast<std::int64_t>(value);
}

Expr scalar_node(const std::string& name, ValueType type, const std::optional<Number>& fallback) {
  detail::check_name(name, "a scalar");
  if (type != ValueType::integer && type != ValueType::real) {
    fail("the scalar '{0}' must be an integer or a float; for a switch, write `{0} != 0`", name);
  }
  Node node;
  node.op = Op::scalar;
  node.type = type;
  node.name = name;
  if (fallback) node.fallback = checked_fallback(name, type, *fallback);
  return detail::intern(std::move(node));
}

}  // namespace

ValueType Expr::type() const { return node_->type; }

Expr Expr::boolean(bool value) { return constant_node(ValueType::boolean, value ? 1 : 0, 0); }

Expr Expr::integer(std::int64_t value) { return constant_node(ValueType::integer, value, 0); }

Expr Expr::real(double value) {
  if (overflows_fp32(value)) {
    fail("{} does not fit fp32, whose largest number is {}; write inf for infinity", value,
         std::numeric_limits<float>::max());
  }
  return constant_node(ValueType::real, 0, static_cast<float>(value));
}

Input::Input(std::string name, DType dtype, int rank)
    : name_(std::move(name)), dtype_(dtype), rank_(rank) {
  detail::check_name(name_, "an input");
  if (detail::is_fp8(dtype)) {
    fail("the input '{}' is {}; expressions cannot read fp8, so convert it to fp16 or fp32", name_,
         name_of(dtype));
  }
  if (dtype > DType::fp64) fail("the input '{}' has no valid dtype", name_);
  if (rank < 1 || rank > fj::kMaxInputRank) {
    fail("the input '{}' has rank {}; expected 1 to {}", name_, rank, fj::kMaxInputRank);
  }
}

Expr Input::at(std::span<const Expr> indices) const {
  if (std::cmp_not_equal(indices.size(), rank_)) {
    fail("the input '{}' has rank {}, but is given {} {}", name_, rank_, indices.size(),
         indices.size() == 1 ? "index" : "indices");
  }
  Node node;
  node.op = Op::load;
  node.type = type_of_element(dtype_);
  node.name = name_;
  node.storage = dtype_;
  for (const Expr& index : indices) {
    if (detail::is_real(index.type())) {
      fail("index {} of the input '{}' is a float; expected an integer (from `//` or `to_int`)",
           node.operands.size() + 1, name_);
    }
    node.operands.push_back(detail::convert(index, ValueType::integer));
  }
  return detail::intern(std::move(node));
}

Scalar::Scalar(const std::string& name, ValueType type, std::optional<Number> fallback)
    : Expr(scalar_node(name, type, fallback)) {}

const std::string& Scalar::name() const { return detail::node_of(*this).name; }
std::optional<Number> Scalar::fallback() const { return detail::node_of(*this).fallback; }

Expr operator+(const Expr& a, const Expr& b) { return make(Op::add, {a, b}); }
Expr operator-(const Expr& a, const Expr& b) { return make(Op::subtract, {a, b}); }
Expr operator*(const Expr& a, const Expr& b) { return make(Op::multiply, {a, b}); }
Expr operator/(const Expr& a, const Expr& b) { return make(Op::divide, {a, b}); }
Expr operator%(const Expr& a, const Expr& b) { return make(Op::modulo, {a, b}); }
Expr operator-(const Expr& a) { return make(Op::negate, {a}); }
Expr operator<(const Expr& a, const Expr& b) { return make(Op::less, {a, b}); }
Expr operator<=(const Expr& a, const Expr& b) { return make(Op::less_equal, {a, b}); }
Expr operator>(const Expr& a, const Expr& b) { return b < a; }
Expr operator>=(const Expr& a, const Expr& b) { return b <= a; }
Expr operator==(const Expr& a, const Expr& b) { return make(Op::equal, {a, b}); }
Expr operator!=(const Expr& a, const Expr& b) { return make(Op::not_equal, {a, b}); }
Expr operator&(const Expr& a, const Expr& b) { return make(Op::bit_and, {a, b}); }
Expr operator|(const Expr& a, const Expr& b) { return make(Op::bit_or, {a, b}); }
Expr operator^(const Expr& a, const Expr& b) { return make(Op::bit_xor, {a, b}); }
Expr operator~(const Expr& a) { return make(Op::bit_not, {a}); }
Expr operator<<(const Expr& a, const Expr& b) { return make(Op::shift_left, {a, b}); }
Expr operator>>(const Expr& a, const Expr& b) { return make(Op::shift_right, {a, b}); }

Expr operator&&(const Expr& a, const Expr& b) {
  return require_truth(a, "the left side of '&&'") & require_truth(b, "the right side of '&&'");
}
Expr operator||(const Expr& a, const Expr& b) {
  return require_truth(a, "the left side of '||'") | require_truth(b, "the right side of '||'");
}
Expr operator!(const Expr& a) { return ~require_truth(a, "'!'"); }

}  // namespace flashjit
