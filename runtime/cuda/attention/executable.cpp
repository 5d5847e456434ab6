#include "runtime/cuda/attention/executable.hpp"

#include <algorithm>
#include <optional>

#include "generator/analysis/hidden_scores.hpp"
#include "generator/emit/kernel.hpp"
#include "runtime/cuda/attention/backward.hpp"
#include "runtime/cuda/attention/decode.hpp"
#include "runtime/cuda/attention/forward.hpp"
#include "support/fail.hpp"

namespace flashjit::detail {
namespace {

/// Plan has checked that a pass was planned before it calls for it.
struct GpuExecutable final : Executable {
  explicit GpuExecutable(MaskKernels kernels) : mask(std::move(kernels)) {}

  [[nodiscard]] std::size_t workspace_bytes(const ForwardCall& call) const override {
    return forward_pass.value().workspace_bytes(call);
  }
  [[nodiscard]] std::size_t workspace_bytes(const BackwardCall& call) const override {
    return backward_pass.value().workspace_bytes(call);
  }
  [[nodiscard]] std::size_t workspace_bytes(const DecodeCall& call) const override {
    return decode_pass.value().workspace_bytes(call);
  }

  void run(const ForwardCall& call, void* workspace, Stream stream) const override {
    forward_pass.value().run(call, workspace, stream);
  }
  void run(const BackwardCall& call, void* workspace, Stream stream) const override {
    backward_pass.value().run(call, workspace, stream);
  }
  void run(const DecodeCall& call, void* workspace, Stream stream) const override {
    decode_pass.value().run(call, workspace, stream);
  }

  [[nodiscard]] bool sums_raw_dq() const override {
    return backward_pass && backward_pass->sums_raw_dq();
  }

  [[nodiscard]] std::size_t mask_bytes(const ForwardCall& call) const override {
    return mask.can_be_prepared() ? mask.table_bytes(call.problem, call.bindings) : 0;
  }
  void prepare_mask(const ForwardCall& call, Workspace memory, Stream stream) const override {
    if (mask.can_be_prepared()) mask.prepare(call.problem, call.bindings, memory, {}, stream);
  }

  MaskKernels mask;
  std::optional<ForwardPass> forward_pass;
  std::optional<BackwardPass> backward_pass;
  std::optional<DecodePass> decode_pass;
};

}  // namespace

std::shared_ptr<const Executable> compile_attention(const std::shared_ptr<Gpu>& gpu,
                                                    const Analysis& analysis, const Shape& shape,
                                                    const PlanOptions& options) {
  if (options.sm_margin >= gpu->num_multiprocessors()) {
    fail("sm_margin: {} leaves none of the {} multiprocessors of the {}", options.sm_margin,
         gpu->num_multiprocessors(), gpu->name());
  }
  const std::vector<KernelConfig> configs =
      configure(analysis, shape, options, find_architecture(gpu->arch(), gpu->name()));
  const std::vector<KernelSource> units = emit_units(analysis, configs);
  const auto modules = gpu->load(units);

  const auto kernel = [&](KernelKind kind,
                          bool prefill = false) -> std::optional<PersistentKernel> {
    for (std::size_t i = 0; i < configs.size(); ++i) {
      if (configs[i].kind != kind || configs[i].prefill != prefill) continue;
      return PersistentKernel(gpu, *modules[i], analysis, configs[i], options.sm_margin);
    }
    return std::nullopt;
  };
  const auto helper = [&](std::string_view name) -> const Module* {
    const auto found = std::ranges::find(units, name, &KernelSource::name);
    return found == units.end() ? nullptr : modules[found - units.begin()].get();
  };
  std::optional<RowKernels> rows;
  if (const Module* module = helper("rows")) rows.emplace(gpu, *module);
  const MaskKernels mask(gpu, helper("mask"), with_hidden_scores(analysis));

  auto executable = std::make_shared<GpuExecutable>(mask);
  if (auto forward = kernel(KernelKind::forward)) {
    std::optional<QueryGathering> gathering;
    if (forward->config().gathers_rows()) gathering.emplace(gpu, *helper("forward"));
    executable->forward_pass.emplace(gpu, std::move(*forward), mask, rows, gathering);
  }
  if (auto keys = kernel(KernelKind::backward)) {
    executable->backward_pass.emplace(gpu, std::move(*keys), kernel(KernelKind::backward_dq),
                                      kernel(KernelKind::backward_ds), mask,
                                      ListInverter(gpu, helper("lists")), rows.value(),
                                      executable->forward_pass, analysis, shape);
  }
  const auto over_cache = [&](bool prefill) -> std::optional<CacheAttention> {
    auto found = kernel(KernelKind::decode, prefill);
    if (!found) return std::nullopt;
    return CacheAttention(std::move(*found), rows.value(), options.batch_invariant);
  };
  if (auto decode = over_cache(false)) {
    executable->decode_pass.emplace(gpu, std::move(*decode), over_cache(true), *modules.back(),
                                    options.batch_invariant);
  }
  return executable;
}

}  // namespace flashjit::detail
