// Causal attention over one sequence on several GPUs, forward and backward:
//
//   mpirun -n 4 build/bin/example_05_distributed /shared/new-file
//
// Every query and key is zero and token t has the value t / length, so that a query's output is the
// mean of the values up to its own, and each rank can check its part.
#include <flashjit/check.hpp>
#include <flashjit/distributed.hpp>
#include <flashjit/flashjit.hpp>

#include <cmath>
#include <cstdio>
#include <vector>

#include "launch.hpp"

namespace {

namespace fd = flashjit::distributed;

constexpr std::int64_t kLength = 4099;
constexpr std::int64_t kHeads = 4;
constexpr std::int64_t kHeadDim = 64;

/// A rank's part of a bf16 tensor of the layout bshd.
class Rows {
 public:
  /// `values` has one number for each token.
  Rows(const flashjit::Engine& engine, const std::vector<double>& values)
      : rows_(std::ssize(values)),
        host_(rows_ * kHeads * kHeadDim),
        memory_(engine.allocate(host_.size() * 2)) {
    std::vector<double> elements;
    for (const double value : values) elements.insert(elements.end(), kHeads * kHeadDim, value);
    flashjit::check::write(elements, view(host_.data()));
    memory_.upload(host_.data(), memory_.bytes());
  }

  [[nodiscard]] flashjit::Tensor tensor() const { return view(memory_.data()); }
  std::vector<double> download() {
    memory_.download(host_.data(), memory_.bytes());
    return flashjit::check::read(view(host_.data()));
  }

 private:
  [[nodiscard]] flashjit::Tensor view(void* data) const {
    return {data, flashjit::bf16, {1, rows_, kHeads, kHeadDim}};
  }

  std::int64_t rows_;
  std::vector<std::uint16_t> host_;
  flashjit::Buffer memory_;
};

bool run(const flashjit::Engine& engine, const fd::Communicator& communicator) {
  const auto variant = flashjit::Variant{}.head_dim(kHeadDim).mask(flashjit::dsl::causal());
  const fd::Plan plan(communicator, variant, {.heads = kHeads, .seq_q = kLength},
                      {.reorder_tokens = true, .plan = {.backward = true}});

  std::vector<double> values;
  for (const auto& [begin, end] : plan.query_tokens()) {
    for (std::int64_t token = begin; token < end; ++token)
      values.push_back(static_cast<double>(token) / kLength);
  }
  const std::vector<double> zeros(values.size());
  const Rows q(engine, zeros), k(engine, zeros), v(engine, values), dout(engine, values);
  const Rows dq(engine, zeros), dk(engine, zeros), dv(engine, zeros);
  Rows out(engine, zeros);
  const flashjit::Buffer lse_memory = engine.allocate(kHeads * values.size() * sizeof(float));
  const flashjit::Tensor lse(lse_memory.data(), flashjit::fp32, {1, kHeads, std::ssize(values)});
  const flashjit::Buffer workspace = engine.allocate(plan.workspace_bytes());

  plan.forward({.q = q.tensor(), .k = k.tensor(), .v = v.tensor(), .out = out.tensor(), .lse = lse},
               workspace);
  plan.backward({.q = q.tensor(),
                 .k = k.tensor(),
                 .v = v.tensor(),
                 .out = out.tensor(),
                 .lse = lse,
                 .dout = dout.tensor(),
                 .dq = dq.tensor(),
                 .dk = dk.tensor(),
                 .dv = dv.tensor()},
                workspace);

  const std::vector<double> result = out.download();
  bool right = true;
  for (std::size_t i = 0; i < result.size(); ++i) {
    right = right && std::abs(result[i] - values[i / (kHeads * kHeadDim)] / 2) < 0.004;
  }
  std::printf("rank %d of %d: %zu tokens under %s, %s\n", communicator.rank(), communicator.ranks(),
              values.size(), std::string(name_of(plan.schedule())).c_str(),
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
