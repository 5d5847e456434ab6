#pragma once

#include <cstdint>
#include <span>

#include "generator/expr/node.hpp"

namespace flashjit::detail {

/// One number. The node's type says which member holds it; a truth value is the integer 0 or 1.
struct Value {
  std::int64_t integer = 0;
  double real = 0;  ///< holds an fp32 float exactly
};

/// What a constant or an operation gives for these operands: the definition of the language's
/// arithmetic, which every back end follows. Variables, scalars and reads are the caller's to find.
Value apply(const Node& node, std::span<const Value> operands);

}  // namespace flashjit::detail
