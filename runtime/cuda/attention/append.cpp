#include "runtime/cuda/attention/append.hpp"

#include <limits>
#include <utility>

#include "support/fail.hpp"
#include "templates/common/append_call.cuh"

namespace flashjit::detail {
namespace {

int blocks_for(const RowExtents& extents) {
  const double rows = 1.0 * extents.batch * extents.rows * extents.heads;
  if (rows > std::numeric_limits<int>::max()) {
    fail("requests x new rows x heads is {}; the GPU takes less than 2^31", rows);
  }
  constexpr int kRowsPerBlock = fj::kRowThreads / fj::kLanesPerRow;
  return static_cast<int>((static_cast<std::int64_t>(rows) + kRowsPerBlock - 1) / kRowsPerBlock);
}

}  // namespace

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
    if (wanted) blocks += blocks_for(extents);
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
