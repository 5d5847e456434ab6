#include "runtime/cuda/attention/rows.hpp"

#include <array>
#include <limits>

#include "generator/emit/kernel.hpp"
#include "runtime/cuda/attention/executable.hpp"
#include "support/fail.hpp"

namespace flashjit::detail {
namespace {

std::int64_t count_rows(const RowExtents& extents) {
  const double rows = 1.0 * extents.batch * extents.rows * extents.heads;
  if (rows > std::numeric_limits<int>::max()) {
    fail("batch x length x heads is {}; the GPU takes less than 2^31", rows);
  }
  return static_cast<std::int64_t>(rows);
}

}  // namespace

RowKernels::RowKernels(std::shared_ptr<Gpu> gpu, std::shared_ptr<const Module> module)
    : gpu_(std::move(gpu)),
      module_(std::move(module)),
      merge_(module_->kernel("merge_rows", fj::kRowThreads, 0)),
      move_(module_->kernel("move_rows", fj::kRowThreads, 0)),
      row_delta_(module_->kernel("compute_deltas", fj::kRowThreads, 0)),
      sum_sink_gradient_(
          module_->kernel("sum_sink_gradient", fj::kRowThreads, fj::kRowThreads * sizeof(float))),
      join_splits_(module_->kernel("join_splits", fj::kRowThreads, 0)),
      transpose_bytes_(module_->kernel("transpose_bytes", fj::kRowThreads, 0)),
      add_limb_sums_(module_->kernel("add_limb_sums", fj::kRowThreads, 0)) {
  join_splits_.starts_early = true;
}

void RowKernels::merge(const MergeCall& call, Stream stream) const {
  launch(merge_, count_rows(call.extents) * fj::kLanesPerRow, &call, stream);
}

void RowKernels::move(const MoveCall& call, Stream stream) const {
  launch(move_, count_rows(call.extents) * fj::kLanesPerRow, &call, stream);
}

void RowKernels::row_delta(const DeltaCall& call, Stream stream) const {
  launch(row_delta_, count_rows(call.extents) * fj::kLanesPerRow, &call, stream);
}

void RowKernels::sum_sink_gradient(const fj::SinkGradientCall& call, Stream stream) const {
  launch(sum_sink_gradient_, std::int64_t{call.dsinks.size} * fj::kRowThreads, &call, stream);
}

void RowKernels::join_splits(const fj::JoinCall& call, Stream stream) const {
  launch(join_splits_, count_rows(call.extents) * (call.extents.width / 4), &call, stream);
}

void RowKernels::transpose_bytes(const fj::TransposeCall& call, Stream stream) const {
  RowExtents tiles = call.extents;
  tiles.rows = (tiles.rows + fj::kTransposeTile - 1) / fj::kTransposeTile;
  launch(transpose_bytes_, count_rows(tiles) * fj::kRowThreads, &call, stream);
}

void RowKernels::add_limb_sums(const fj::LimbSumCall& call, Stream stream) const {
  launch(add_limb_sums_, call.num_elements, &call, stream);
}

void RowKernels::launch(const Kernel& kernel, std::int64_t threads, const void* call,
                        Stream stream) const {
  if (threads == 0) return;
  const Gpu::Scope scope(*gpu_);
  void* parameter = const_cast<void*>(call);
  const auto blocks = static_cast<std::uint32_t>((threads - 1) / kernel.threads + 1);
  gpu_->launch(kernel, blocks, &parameter, stream);
}

std::shared_ptr<const RowOperations> compile_row_operations(const std::shared_ptr<Gpu>& gpu) {
  return std::make_shared<RowKernels>(gpu, gpu->load(std::array{emit_row_kernels()}).front());
}

}  // namespace flashjit::detail
