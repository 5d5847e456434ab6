// Decoding in a CUDA graph: captured once, and replayed as the cache grows, since the lengths are
// read on the GPU. Every query is zero and token t has the value t, so step t gives t / 2.
#include <cuda_runtime_api.h>

#include <cmath>
#include <cstdio>
#include <stdexcept>

#include "array.hpp"

namespace {

void must(cudaError_t error) {
  if (error != cudaSuccess) throw std::runtime_error(cudaGetErrorString(error));
}

}  // namespace

int main() {
  using namespace flashjit;
  if (int gpus = 0; cudaGetDeviceCount(&gpus) != cudaSuccess || gpus == 0) {
    std::puts("skipped: a graph needs a GPU");
    return 77;
  }
  // Plan and allocate before the capture: the call itself only launches.
  const Engine engine({.device = DeviceKind::cuda});
  const Plan plan = engine.plan(Variant().mask(dsl::causal()),
                                {.batch = 2, .heads = 8, .kv_heads = 2, .seq_q = 1, .seq_k = 1024},
                                {.forward = false, .decode = true});
  const Buffer workspace = engine.allocate(plan.workspace_bytes());
  Array q(engine, bf16, {2, 1, 8, 128}), out(engine, bf16, {2, 1, 8, 128});
  Array k_new(engine, bf16, {2, 1, 2, 128}), v_new(engine, bf16, {2, 1, 2, 128});
  Array keys(engine, bf16, {2, 1024, 2, 128}), values(engine, bf16, {2, 1024, 2, 128});
  Array lengths(engine, DType::int32, {2});

  cudaStream_t stream = nullptr;
  cudaGraph_t graph = nullptr;
  cudaGraphExec_t step = nullptr;
  must(cudaStreamCreate(&stream));
  must(cudaStreamBeginCapture(stream, cudaStreamCaptureModeGlobal));
  plan.decode({.q = q.tensor(),
               .cache = {.k = keys.tensor(), .v = values.tensor(), .lengths = lengths.tensor()},
               .out = out.tensor(),
               .k_new = k_new.tensor(),
               .v_new = v_new.tensor()},
              workspace, stream);
  must(cudaStreamEndCapture(stream, &graph));
  must(cudaGraphInstantiateWithFlags(&step, graph, 0));

  bool right = true;
  for (int t = 0; t < 200; ++t) {
    lengths.fill(t);  // before the append
    v_new.fill(t);
    must(cudaGraphLaunch(step, stream));
    must(cudaStreamSynchronize(stream));
    for (const double x : out.values()) right = right && std::abs(x - t / 2.0) <= t / 256.0;
  }
  std::printf("200 replays: %s\n", right ? "right" : "wrong");
  must(cudaGraphExecDestroy(step));
  must(cudaGraphDestroy(graph));
  must(cudaStreamDestroy(stream));
  return right ? 0 : 1;
}
