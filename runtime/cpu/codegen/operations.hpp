#pragma once

#include <cstdint>
#include <vector>

#include "generator/expr/node.hpp"
#include "runtime/cpu/codegen/assembler.hpp"

/// The operations of the expression language, with the meaning that generator/expr/value.cpp gives.
namespace flashjit::detail::cpu {

enum class Transcendentals : std::uint8_t {
  libm,        ///< the interpreter's values bit for bit, so a mask agrees with its tiles' verdicts
  vectorised,  ///< exp, exp2 and tanh may differ from those in the last places
};

/// Any operation but a leaf or a conversion. Integer operands have one width, which holds the
/// result.
Term write_operation(Op op, const std::vector<Term>& operands, Transcendentals transcendentals);
Term write_conversion(const Term& value, Element target);

}  // namespace flashjit::detail::cpu
