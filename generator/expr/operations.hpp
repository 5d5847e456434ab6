#pragma once

#include <cstdint>
#include <span>
#include <string_view>

#include "generator/expr/node.hpp"

namespace flashjit::detail {

/// What an operation converts its operands to. Types widen in the order of ValueType.
enum class Typing : std::uint8_t {
  given,       ///< not built by `make`
  number,      ///< the widest of them, at least an integer
  real,        ///< the widest of them, at least a float
  single,      ///< fp32
  comparison,  ///< as `number`; the result is a truth value
  bitwise,     ///< the widest of them; a float is refused
  shift,       ///< integers; a float is refused
  select,      ///< a truth value, then the wider of the arms
};

struct Operation {
  Op op;
  std::string_view name;  ///< in text: an operator's symbol or a function's name
  std::size_t arity;
  Typing typing;

  [[nodiscard]] constexpr bool is_function() const { return name[0] >= 'a' && name[0] <= 'z'; }
};

/// A function listed here is parsed and printed with no more ado; `apply` gives its meaning.
std::span<const Operation> operations();
const Operation& operation(Op op);

/// Whether it is a function that a math library only approximates.
constexpr bool is_transcendental(Op op) { return op >= Op::pow && op <= Op::erf && op != Op::sqrt; }

/// Refuses anything but a truth value. `user` names what needs it: "'&&'", "a mask".
const Expr& require_truth(const Expr& value, std::string_view user);

}  // namespace flashjit::detail
