#include "runtime/cuda/attention/executable.hpp"

#include <optional>

#include "generator/emit/kernel.hpp"
#include "runtime/cuda/attention/backward.hpp"
#include "support/fail.hpp"

namespace flashjit::detail {
namespace {

/// Plan has checked that a pass was planned before it calls for it.
class GpuExecutable final : public Executable {
 public:
  GpuExecutable(std::shared_ptr<Gpu> gpu, std::optional<PersistentKernel> forward,
                std::optional<BackwardPass> backward)
      : gpu_(std::move(gpu)), forward_(std::move(forward)), backward_(std::move(backward)) {}

  [[nodiscard]] std::size_t workspace_bytes(const ForwardCall& call) const override {
    return forward_.value().scratch_bytes(call.problem);
  }

  [[nodiscard]] std::size_t workspace_bytes(const BackwardCall& call) const override {
    return backward_.value().workspace_bytes(call);
  }

  void forward(const ForwardCall& call, void* workspace, Stream stream) const override {
    const PersistentKernel& kernel = forward_.value();
    const KernelConfig& config = kernel.config();
    fj::ForwardParameters p{{},
                            {},
                            {},
                            kernel.walk(call.problem, 1, workspace),
                            call.q,
                            call.k,
                            call.v,
                            call.out,
                            call.lse,
                            call.previous_out,
                            call.previous_lse,
                            call.sinks};
    if (call.problem.q.rows == 0 || p.walk.order.num_items == 0) return;
    const Gpu::Scope scope(*gpu_);
    const bool no_keys = call.problem.kv.rows == 0;
    kernel.map(p.q_map, p.q, false, config.head_dim, config.tile_queries / config.consumers(),
               workspace);
    kernel.map(p.k_map, p.k, no_keys, config.head_dim, config.tile_keys, workspace);
    kernel.map(p.v_map, p.v, no_keys, config.value_dim, config.tile_keys, workspace);
    kernel.launch(&p, p.walk, call.bindings, stream);
  }

  void backward(const BackwardCall& call, void* workspace, Stream stream) const override {
    backward_.value().run(call, workspace, stream);
  }

 private:
  std::shared_ptr<Gpu> gpu_;
  std::optional<PersistentKernel> forward_;
  std::optional<BackwardPass> backward_;
};

}  // namespace

std::shared_ptr<const Executable> compile_attention(const std::shared_ptr<Gpu>& gpu,
                                                    const Analysis& analysis, const Shape& shape,
                                                    const PlanOptions& options) {
  if (options.sm_margin >= gpu->num_multiprocessors()) {
    fail("sm_margin: {} leaves none of the {} multiprocessors of the {}", options.sm_margin,
         gpu->num_multiprocessors(), gpu->name());
  }
  const std::vector<KernelConfig> configs = configure(analysis, shape, options, gpu->arch());
  std::vector<KernelSource> units;
  units.reserve(configs.size() + 1);
  for (const KernelConfig& config : configs) units.push_back(emit_kernel(analysis, config));
  if (options.backward) units.push_back(emit_row_kernels());
  const auto modules = gpu->load(units);

  const auto kernel = [&](KernelKind kind) -> std::optional<PersistentKernel> {
    for (std::size_t i = 0; i < configs.size(); ++i) {
      if (configs[i].kind != kind) continue;
      return PersistentKernel(gpu, modules[i], analysis, configs[i], options.sm_margin);
    }
    return std::nullopt;
  };
  std::optional<BackwardPass> backward;
  if (auto keys = kernel(KernelKind::backward)) {
    backward.emplace(gpu, std::move(*keys), kernel(KernelKind::backward_dq),
                     RowKernels(gpu, modules.back()), analysis, shape, options.deterministic);
  }
  return std::make_shared<GpuExecutable>(gpu, kernel(KernelKind::forward), std::move(backward));
}

}  // namespace flashjit::detail
