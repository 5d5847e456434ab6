#pragma once

#include "runtime/distributed/schedule/program.hpp"

namespace flashjit::distributed::detail {

/// Runs the program on symbols instead of numbers, and throws InternalError at the first of:
/// - a message without its counterpart in the same step, the only way to wait for ever;
/// - a read of something that is not there, or of memory that a transfer is using;
/// - a result that is not finished exactly once, counts a pair twice, or lacks a visible pair.
/// It shares only the data structures with the code that builds programs.
void check_program(const Problem& problem, const Program& program);

}  // namespace flashjit::distributed::detail
