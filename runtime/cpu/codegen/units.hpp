#pragma once

#include "generator/analysis/analysis.hpp"
#include "runtime/cpu/codegen/assembler.hpp"

/// Write the functions that runtime/cpu/kernels.hpp describes, for vectors of `lanes` floats.
namespace flashjit::detail::cpu {

void write_multiply(Assembler& a, int lanes);
/// `softmax_step`, `softmax_backward`, `chain`, `hide` and `drop`.
void write_softmax(Assembler& a, int lanes);
/// `transpose`, `widen_<type>` and `narrow_<type>`.
void write_movement(Assembler& a);
/// `mask`, `score` and `derive`, as far as the variant needs them.
void write_variant(Assembler& a, const Analysis& analysis, int lanes);

}  // namespace flashjit::detail::cpu
