#pragma once

#include <array>
#include <concepts>
#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <utility>
#include <variant>

#include "flashjit/export.h"
#include "flashjit/tensor.hpp"

namespace flashjit {

namespace detail {
struct Internals;
struct Node;
}  // namespace detail

/// What an expression computes: a truth value, a 64-bit integer, or a float of 32 or 64 bits.
enum class ValueType : std::uint8_t { boolean, integer, real, real64 };

/// A cheap handle on an immutable, typed expression graph. It never converts to `bool`.
class FLASHJIT_API Expr {
 public:
  /// A constant: `true`, `128`, `0.5`.
  template <class T>
    requires std::integral<T> || std::floating_point<T>
  Expr(T value) : Expr(constant(value)) {}  // NOLINT(google-explicit-constructor)

  [[nodiscard]] ValueType type() const;
  /// The text form, which parses back to the same graph.
  [[nodiscard]] std::string str() const;

 private:
  friend struct detail::Internals;
  explicit Expr(std::shared_ptr<const detail::Node> node) : node_(std::move(node)) {}

  template <class T>
  static Expr constant(T value) {
    if constexpr (std::same_as<T, bool>) {
      return boolean(value);
    } else if constexpr (std::integral<T>) {
      return integer(static_cast<std::int64_t>(value));
    } else {
      return real(static_cast<double>(value));
    }
  }
  static Expr boolean(bool value);
  static Expr integer(std::int64_t value);
  static Expr real(double value);

  std::shared_ptr<const detail::Node> node_;
};

/// A tensor that expressions index, bound by name at each call.
class FLASHJIT_API Input {
 public:
  Input(std::string name, DType dtype, int rank = 1);

  /// One element. A negative index counts from the end; one still out of range is clamped.
  template <std::convertible_to<Expr>... Indices>
  Expr operator()(const Indices&... indices) const {
    const std::array<Expr, sizeof...(Indices)> list{Expr(indices)...};
    return at(list);
  }
  [[nodiscard]] Expr at(std::span<const Expr> indices) const;

  [[nodiscard]] const std::string& name() const { return name_; }
  [[nodiscard]] DType dtype() const { return dtype_; }
  [[nodiscard]] int rank() const { return rank_; }

 private:
  std::string name_;
  DType dtype_;
  int rank_;
};

/// The value of a run-time scalar.
using Number = std::variant<std::int64_t, double>;

/// A number that can change from call to call without a compile. An integer one holds 32 bits.
class FLASHJIT_API Scalar : public Expr {
 public:
  /// `fallback` serves the calls that do not bind the scalar.
  Scalar(const std::string& name, ValueType type, std::optional<Number> fallback = {});

  [[nodiscard]] const std::string& name() const;
  [[nodiscard]] std::optional<Number> fallback() const;
};

FLASHJIT_API Expr operator+(const Expr& a, const Expr& b);
FLASHJIT_API Expr operator-(const Expr& a, const Expr& b);
FLASHJIT_API Expr operator*(const Expr& a, const Expr& b);
/// True division, also of two integers; `dsl::floor_div` is Python's `//`.
FLASHJIT_API Expr operator/(const Expr& a, const Expr& b);
/// Takes the sign of `b`, as in Python.
FLASHJIT_API Expr operator%(const Expr& a, const Expr& b);
FLASHJIT_API Expr operator-(const Expr& a);
FLASHJIT_API Expr operator<(const Expr& a, const Expr& b);
FLASHJIT_API Expr operator<=(const Expr& a, const Expr& b);
FLASHJIT_API Expr operator>(const Expr& a, const Expr& b);
FLASHJIT_API Expr operator>=(const Expr& a, const Expr& b);
FLASHJIT_API Expr operator==(const Expr& a, const Expr& b);
FLASHJIT_API Expr operator!=(const Expr& a, const Expr& b);
FLASHJIT_API Expr operator&&(const Expr& a, const Expr& b);
FLASHJIT_API Expr operator||(const Expr& a, const Expr& b);
FLASHJIT_API Expr operator!(const Expr& a);
/// Bitwise on integers, logical on truth values.
FLASHJIT_API Expr operator&(const Expr& a, const Expr& b);
FLASHJIT_API Expr operator|(const Expr& a, const Expr& b);
FLASHJIT_API Expr operator^(const Expr& a, const Expr& b);
FLASHJIT_API Expr operator~(const Expr& a);
FLASHJIT_API Expr operator<<(const Expr& a, const Expr& b);
FLASHJIT_API Expr operator>>(const Expr& a, const Expr& b);

}  // namespace flashjit
