#include "runtime/cuda/attention/append.hpp"

#include <utility>

#include "runtime/cuda/attention/rows.hpp"
#include "templates/common/append_call.cuh"

namespace flashjit::detail {

AppendKernel::AppendKernel(std::shared_ptr<Gpu> gpu, std::shared_ptr<const Module> module)
    : gpu_(std::move(gpu)),
      module_(std::move(module)),
      append_(module_->kernel("append_rows", fj::kRowThreads, 0)) {}

void AppendKernel::run(const DecodeCall& call, int head_dim, int value_dim,
                       const fj::Rows& rotated_q, Stream stream) const {
  const fj::Problem& problem = call.problem;
  if (problem.batch == 0) return;
  const int entries = problem.q.cu_seqlens != nullptr ? 1 : problem.batch;
  int blocks = 0;
  const auto part = [&](bool wanted, RowExtents extents, const fj::Rows& source,
                        const fj::Rows& target, const fj::Descale& descale) {
    const fj::AppendPart result{extents, source, target, descale, blocks};
    if (wanted) blocks += row_blocks(extents);
    return result;
  };
  const int fresh = call.cache.fresh.rows;
  fj::AppendCall parameters{
      part(call.k_new.data != nullptr, {entries, fresh, problem.kv_heads, head_dim}, call.k_new,
           call.k, call.descales.k),
      part(call.v_new.data != nullptr, {entries, fresh, problem.kv_heads, value_dim}, call.v_new,
           call.v, call.descales.v),
      part(call.rotary.cos != nullptr, {entries, problem.q.rows, problem.heads, head_dim}, call.q,
           rotated_q, {}),
      call.cache,
      problem.q,
      problem.batch,
      call.rotary,
      gpu_->faults()};
  if (blocks == 0) return;
  const Gpu::Scope scope(*gpu_);
  void* parameter = &parameters;
  gpu_->launch(append_, blocks, &parameter, stream);
}

}  // namespace flashjit::detail
