#pragma once

#include "problem.hpp"

/// Lists of blocks, by their names in BlockLists.
namespace flashjit::cli {

/// Takes those of the input file, as int32. The library checks their shapes and entries.
Tensors take_lists(const ProblemFlags& flags, const Variant& variant, Tensors& file);

/// For each KV head and block of queries, Problem::listed different blocks, or all that there are.
/// With full blocks, half of them are such.
Tensors random_lists(const Problem& problem);

}  // namespace flashjit::cli
