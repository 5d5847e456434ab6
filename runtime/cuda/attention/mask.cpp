#include "runtime/cuda/attention/mask.hpp"

#include <algorithm>
#include <cmath>

#include "runtime/cuda/attention/layout.hpp"

namespace flashjit::detail {
namespace {

constexpr int kWarpThreads = 32;
constexpr int kWarpsInBlock = fj::kRowThreads / kWarpThreads;
constexpr int kResidentWarps = 32;  // on a multiprocessor, about

std::uint32_t blocks_for(double warps) {
  return static_cast<std::uint32_t>((warps + kWarpsInBlock - 1) / kWarpsInBlock);
}

}  // namespace

MaskKernels::MaskKernels(std::shared_ptr<Gpu> gpu, const Module* module, const Analysis& analysis)
    : MaskLayout(analysis), gpu_(std::move(gpu)) {
  if (module == nullptr) return;
  summarise_ = module->kernel("summarise", fj::kRowThreads, 0);
  classify_ = module->kernel("classify_cells", fj::kRowThreads, 0);
  evaluate_ = module->kernel("evaluate_cells", fj::kRowThreads, 0);
  classify_.starts_early = evaluate_.starts_early = true;
  summarise_.starts_early = has_documents();  // only then does it wait
}

fj::MaskTable MaskKernels::prepare(const fj::Problem& problem, const Bindings& bindings,
                                   Workspace memory, MaskReaders readers, Stream stream) const {
  if (!has_residual()) return {};
  fj::MaskCall call = lay_out(problem, bindings, memory, readers);
  const fj::MaskTable& table = call.walk.mask;
  fj::MaskWork& work = call.work;
  const Gpu::Scope scope(*gpu_);
  const double all_warps = gpu_->num_multiprocessors() * kResidentWarps;
  constexpr double kZerosPerWarp = 4096;
  const double clearing =
      std::min(std::ceil(static_cast<double>(work.zero_bytes) / kZerosPerWarp), all_warps);
  gpu_->start(summarise_,
              blocks_for(std::max<double>(table.first_summary[num_summaries()], clearing)), stream,
              &call, &bindings);
  if (table.cells == nullptr) return table;

  const double rows = 1.0 * work.entries * work.heads * table.q_cells;
  work.warps_in_row =
      std::clamp(static_cast<int>(2 * all_warps / rows), 1, fj::groups_in(table.kv_cells));
  gpu_->start(classify_, blocks_for(checked_count(rows * work.warps_in_row, "tiles")), stream,
              &call, &bindings);
  gpu_->start(evaluate_, blocks_for(std::min(rows * table.kv_cells, all_warps)), stream, &call,
              &bindings);
  return table;
}

}  // namespace flashjit::detail
