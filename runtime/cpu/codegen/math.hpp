#pragma once

#include "runtime/cpu/codegen/assembler.hpp"
#include "templates/common/problem.cuh"

/// Functions of fp32 that stay in vector registers, good to a few units in the last place.
namespace flashjit::detail::cpu {

/// exp(x) for x up to about 0, as a softmax needs it. What could never count beside exp(0) is
/// exactly 0, so that no denormal slows the products that follow.
Term softmax_exp(const Term& x);
Term vector_exp(const Term& x);
Term vector_exp2(const Term& x);
Term vector_tanh(const Term& x);

/// How a float of that type lies in memory.
Element storage_of(fj::FloatType type);
Term to_fp32(const Term& stored, fj::FloatType type);
/// Rounds to nearest, ties to even.
Term from_fp32(const Term& x, fj::FloatType type);

}  // namespace flashjit::detail::cpu
