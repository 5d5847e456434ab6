// Causal attention over one sequence on several GPUs, forward and backward:
//
//   mpirun -n 4 build/bin/example_05_distributed /shared/new-file
//
// Every query and key is zero and token t has the value t / length, so that a query's output is the
// mean of the values up to its own, and each rank can check its part.
#include <flashjit/distributed.hpp>

#include <cmath>
#include <cstdio>
#include <vector>

#include "array.hpp"
#include "launch.hpp"

namespace {

namespace fd = flashjit::distributed;

constexpr std::int64_t kLength = 4099;
constexpr std::int64_t kHeads = 4;
constexpr std::int64_t kHeadDim = 64;

bool run(const flashjit::Engine& engine, const fd::Communicator& communicator) {
  const auto variant = flashjit::Variant{}.head_dim(kHeadDim).mask(flashjit::dsl::causal());
  const fd::Plan plan(communicator, variant, {.heads = kHeads, .seq_q = kLength},
                      {.reorder_tokens = true, .plan = {.backward = true}});

  std::vector<double> values;
  for (const auto& [begin, end] : plan.query_tokens()) {
    for (std::int64_t token = begin; token < end; ++token)
      values.insert(values.end(), kHeads * kHeadDim, static_cast<double>(token) / kLength);
  }
  const std::int64_t tokens = std::ssize(values) / (kHeads * kHeadDim);
  const auto rows = [&] { return Array(engine, flashjit::bf16, {1, tokens, kHeads, kHeadDim}); };
  Array q = rows(), k = rows(), v = rows(), out = rows(), dq = rows(), dk = rows(), dv = rows();
  const Array lse(engine, flashjit::fp32, {1, kHeads, tokens});
  v.assign(values);
  const flashjit::Buffer workspace = engine.allocate(plan.workspace_bytes());

  plan.forward({q.tensor(), k.tensor(), v.tensor(), out.tensor(), lse.tensor()}, workspace);
  plan.backward({.q = q.tensor(),
                 .k = k.tensor(),
                 .v = v.tensor(),
                 .out = out.tensor(),
                 .lse = lse.tensor(),
                 .dout = v.tensor(),
                 .dq = dq.tensor(),
                 .dk = dk.tensor(),
                 .dv = dv.tensor()},
                workspace);

  const std::vector<double> result = out.values();
  bool right = true;
  for (std::size_t i = 0; i < result.size(); ++i) {
    right = right && std::abs(result[i] - values[i] / 2) < 0.004;
  }
  std::printf("rank %d of %d: %zu tokens under %s, %s\n", communicator.rank(), communicator.ranks(),
              static_cast<std::size_t>(tokens), std::string(name_of(plan.schedule())).c_str(),
              right ? "right" : "WRONG");
  return right;
}

}  // namespace

int main(int argc, char** argv) {
  if (argc != 2) {
    std::fprintf(stderr, "usage: mpirun -n RANKS %s NEW-FILE-THAT-ALL-RANKS-SEE\n", argv[0]);
    return 2;
  }
  try {
    const launch::Process process;
    const flashjit::Engine engine({.device_index = process.gpu});
    if (engine.device() != flashjit::DeviceKind::cuda) {
      std::puts("skipped: NCCL needs a GPU");
      return 77;
    }
    const launch::SharedId id(argv[1], process.rank);
    return run(engine, fd::Communicator::nccl(engine, id.get(), process.rank, process.ranks)) ? 0
                                                                                              : 1;
  } catch (const std::exception& error) {
    std::fprintf(stderr, "%s\n", error.what());
    return 1;
  }
}
