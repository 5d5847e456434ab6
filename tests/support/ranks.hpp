#pragma once

#include "flashjit/distributed.hpp"
#include "tests/support/problem.hpp"

namespace flashjit::test {

/// Plans the problem, with its own options and scalars, on `ranks` ranks in this process.
/// `balanced` also gets the contents of its tensors.
inline distributed::Rehearsal plan_ranks(Problem& problem, int ranks,
                                         distributed::Options options) {
  const Description& d = problem.description;
  options.plan = problem.options();
  options.scalars = problem.scalars;
  if (options.schedule == distributed::Schedule::balanced) {
    options.cu_seqlens = on(Side::host, problem.cu_seqlens_q);
    options.inputs = bindings(Side::host, problem.inputs);
  }
  const Shape shape{d.batch, d.heads, d.kv_heads, d.seq_q, d.seq_k};
  return {problem.engine, problem.variant, shape, ranks, options};
}

/// Runs the problem's passes, and leaves the results in its arrays.
inline void run_ranks(const Problem& problem, const distributed::Rehearsal& rehearsal) {
  for (const auto& result : problem.results()) result.second.poison();
  problem.upload();
  ForwardArguments forward = problem.forward_arguments();
  forward.cu_seqlens_k = forward.cu_seqlens_q;
  rehearsal.forward(forward);
  if (problem.description.backward) {
    BackwardArguments backward = problem.backward_arguments();
    backward.cu_seqlens_k = backward.cu_seqlens_q;
    rehearsal.backward(backward);
  }
  problem.collect(problem.results());
}

}  // namespace flashjit::test
