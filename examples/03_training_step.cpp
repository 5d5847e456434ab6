// Forward, backward, update: gradient descent on q, k and v, for the loss |out|^2 / 2.
#include <cstdio>

#include "array.hpp"

namespace {

void descend(Array& weights, Array& gradient) {
  constexpr double kRate = 0.2;
  std::vector<double> values = weights.values();
  const std::vector<double> slopes = gradient.values();
  for (std::size_t i = 0; i < values.size(); ++i) values[i] -= kRate * slopes[i];
  weights.assign(values);
}

}  // namespace

int main() {
  using namespace flashjit;
  const Engine engine;
  const Plan plan = engine.plan(Variant().head_dim(64).mask(dsl::causal()),
                                {.heads = 2, .seq_q = 200}, {.backward = true});
  const Buffer workspace = engine.allocate(plan.workspace_bytes());

  const auto rows = [&] { return Array(engine, bf16, {1, 200, 2, 64}); };
  Array q = rows(), k = rows(), v = rows(), out = rows(), dq = rows(), dk = rows(), dv = rows();
  const Array lse(engine, fp32, {1, 2, 200});  // backward needs forward's log-sum-exp
  q.randomise(1);
  k.randomise(2);
  v.randomise(3);

  double previous_loss = 0;
  for (int step = 0; step < 4; ++step) {
    plan.forward({q.tensor(), k.tensor(), v.tensor(), out.tensor(), lse.tensor()}, workspace);
    double loss = 0;
    for (const double x : out.values()) loss += x * x / 2;
    std::printf("step %d: loss %.1f\n", step, loss);
    if (step > 0 && !(loss < previous_loss)) return 1;
    previous_loss = loss;

    plan.backward({.q = q.tensor(),
                   .k = k.tensor(),
                   .v = v.tensor(),
                   .out = out.tensor(),
                   .lse = lse.tensor(),
                   .dout = out.tensor(),  // this loss's gradient by out is out itself
                   .dq = dq.tensor(),
                   .dk = dk.tensor(),
                   .dv = dv.tensor()},
                  workspace);
    descend(q, dq);
    descend(k, dk);
    descend(v, dv);
  }
}
