// Describe a variant, plan it, call it. The engine takes the GPU if there is one, else the CPU.
#include <cstdio>

#include "array.hpp"

int main() {
  using namespace flashjit;
  const Variant variant = Variant().dtype(bf16).head_dim(64).mask(dsl::causal());

  // Planning does all that is slow. The first time, it compiles.
  const Engine engine;
  const Plan plan = engine.plan(variant, {.batch = 1, .heads = 4, .seq_q = 256});
  const Buffer workspace = engine.allocate(plan.workspace_bytes());

  const auto rows = [&] { return Array(engine, bf16, {1, 256, 4, 64}); };  // batch, seq, head, dim
  Array q = rows(), k = rows(), v = rows(), out = rows();
  q.randomise(1);
  k.randomise(2);
  v.randomise(3);

  plan.forward({.q = q.tensor(), .k = k.tensor(), .v = v.tensor(), .out = out.tensor()}, workspace);
  engine.synchronize();

  const check::Reference reference(variant, ForwardArguments{q.host(), k.host(), v.host()});
  const check::Comparison comparison = reference.compare("out", out.host());
  std::printf("%s\n%s\n", engine.device_name().c_str(), comparison.str().c_str());
  return comparison.passed() ? 0 : 1;
}
