// A variant of one's own: causal attention within documents, with softly capped scores.
#include <cstdio>

#include "array.hpp"

int main() {
  using namespace flashjit;
  namespace d = flashjit::dsl;
  // An input is a tensor and a scalar a number. Both are given at each call, and never compiled in.
  const auto document = d::input<int>("document");
  const auto cap = d::scalar<float>("cap");
  const Variant variant = Variant()
                              .head_dim(64)
                              .mask(d::causal() && document(d::q) == document(d::kv))
                              .score(cap * d::tanh(d::score / cap));

  const Engine engine;
  const Plan plan = engine.plan(variant, {.heads = 2, .seq_q = 300});
  const Buffer workspace = engine.allocate(plan.workspace_bytes());

  const auto rows = [&] { return Array(engine, bf16, {1, 300, 2, 64}); };
  Array q = rows(), k = rows(), v = rows(), out = rows();
  q.randomise(1);
  k.randomise(2);
  v.randomise(3);
  Array ids(engine, DType::int32, {300});
  std::vector<double> two_documents(130, 0);
  two_documents.resize(300, 1);
  ids.assign(two_documents);

  for (const double limit : {2.0, 30.0}) {
    plan.forward({.q = q.tensor(),
                  .k = k.tensor(),
                  .v = v.tensor(),
                  .out = out.tensor(),
                  .inputs = {{document, ids.tensor()}},
                  .scalars = {{cap, limit}}},
                 workspace);
    const ForwardArguments on_host{.q = q.host(),
                                   .k = k.host(),
                                   .v = v.host(),
                                   .inputs = {{document, ids.host()}},
                                   .scalars = {{cap, limit}}};
    const auto comparison = check::Reference(variant, on_host).compare("out", out.host());
    std::printf("cap %g: %s\n", limit, comparison.str().c_str());
    if (!comparison.passed()) return 1;
  }
}
