#include "runtime/cuda/attention/rows.hpp"

#include <algorithm>
#include <array>
#include <limits>

#include "generator/emit/kernel.hpp"
#include "runtime/cuda/attention/executable.hpp"
#include "support/fail.hpp"
#include "templates/common/audit.cuh"

namespace flashjit::detail {
namespace {

std::int64_t count_rows(const RowExtents& extents) {
  const double rows = 1.0 * extents.batch * extents.rows * extents.heads;
  if (rows > std::numeric_limits<int>::max()) {
    fail("batch x length x heads is {}; the GPU takes less than 2^31", rows);
  }
  return static_cast<std::int64_t>(rows);
}

Kernel load(const Module& module, const char* entry, int shared_bytes = 0) {
  Kernel kernel = module.kernel(entry, fj::kRowThreads, shared_bytes);
  kernel.starts_early = true;
  return kernel;
}

}  // namespace

int row_blocks(const RowExtents& extents) {
  constexpr int kBlockRows = fj::kRowThreads / fj::kLanesPerRow;
  return static_cast<int>((count_rows(extents) + kBlockRows - 1) / kBlockRows);
}

int checking_blocks(std::int64_t count) {
  constexpr int kMostBlocks = 4096;
  const std::int64_t side = (count + fj::kRowThreads - 1) / fj::kRowThreads;
  return static_cast<int>(std::min<std::int64_t>(side * side, kMostBlocks));
}

RowKernels::RowKernels(std::shared_ptr<Gpu> gpu, const Module& module)
    : gpu_(std::move(gpu)),
      merge_(load(module, "merge_rows", sizeof(fj::MergeWeights))),
      append_(load(module, "append_slots")),
      move_(load(module, "move_rows")),
      prepare_backward_(load(module, "prepare_backward")),
      sum_sink_gradient_(load(module, "sum_sink_gradient", fj::kRowThreads * sizeof(float))),
      join_splits_(load(module, "join_splits")),
      transpose_bytes_(load(module, "transpose_bytes")),
      end_gradient_(load(module, "end_gradient")),
      audit_(module.kernel("audit_call", fj::kRowThreads, 0)) {}

void RowKernels::merge(const MergeCall& call, Stream stream) const {
  MergeCall parameters = call;
  parameters.faults = gpu_->faults();
  launch(merge_, count_rows(call.extents) * fj::kLanesPerRow, &parameters, stream);
}

void RowKernels::append(const SlotAppendCall& call, Stream stream) const {
  SlotAppendCall parameters = call;
  parameters.v.first_block = row_blocks(call.k.extents);
  parameters.first_checking_block = parameters.v.first_block + row_blocks(call.v.extents);
  parameters.faults = gpu_->faults();
  const std::int64_t blocks = parameters.first_checking_block +
                              (call.allows_repeats ? 0 : checking_blocks(call.mapping.tokens));
  launch(append_, blocks * fj::kRowThreads, &parameters, stream);
}

void RowKernels::move(const MoveCall& call, Stream stream) const {
  move_all({{{call}}, 1}, stream);
}

void RowKernels::move_all(fj::MoveCalls calls, Stream stream) const {
  for (int i = 0; i < calls.count; ++i) {
    calls.first_block[i + 1] = calls.first_block[i] + row_blocks(calls.at[i].call.extents);
  }
  launch(move_, std::int64_t{calls.first_block[calls.count]} * fj::kRowThreads, &calls, stream);
}

void RowKernels::row_delta(const DeltaCall& call, Stream stream) const {
  prepare_backward({call, nullptr, 0}, stream);
}

void RowKernels::audit(const fj::AuditCall& call, Stream stream) const {
  // It runs on the few multiprocessors that attention leaves free.
  constexpr int kMostThreads = 32 * fj::kRowThreads;
  launch(audit_, std::clamp<std::int64_t>(call.elements / 4, 1, kMostThreads), &call, stream);
}

void RowKernels::prepare_backward(fj::PrepareCall call, Stream stream) const {
  call.faults = gpu_->faults();
  constexpr std::int64_t kZerosPerThread = 256;
  const std::int64_t threads =
      std::max<std::int64_t>(count_rows(call.deltas.extents) * fj::kLanesPerRow,
                             (call.zero_bytes + kZerosPerThread - 1) / kZerosPerThread);
  launch(prepare_backward_, threads, &call, stream);
}

void RowKernels::sum_sink_gradient(const fj::SinkGradientCall& call, Stream stream) const {
  launch(sum_sink_gradient_, std::int64_t{call.dsinks.size} * fj::kRowThreads, &call, stream);
}

void RowKernels::join_splits(const fj::JoinCall& call, int notes, Stream stream) const {
  launch(join_splits_, std::int64_t{notes} * call.blocks_per_note.value() * fj::kRowThreads, &call,
         stream);
}

void RowKernels::transpose_bytes(const fj::TransposeCall& call, Stream stream) const {
  RowExtents tiles = call.extents;
  tiles.rows = (tiles.rows + fj::kTransposeTile - 1) / fj::kTransposeTile;
  launch(transpose_bytes_, count_rows(tiles) * fj::kRowThreads, &call, stream);
}

void RowKernels::end_gradient(const fj::GradientEndCall& call, Stream stream) const {
  launch(end_gradient_, call.num_elements, &call, stream);
}

void RowKernels::launch(const Kernel& kernel, std::int64_t threads, const void* call,
                        Stream stream) const {
  if (threads == 0) return;
  const Gpu::Scope scope(*gpu_);
  const auto blocks = static_cast<std::uint32_t>((threads - 1) / kernel.threads + 1);
  gpu_->start(kernel, blocks, stream, call);
}

std::shared_ptr<const RowOperations> compile_row_operations(const std::shared_ptr<Gpu>& gpu) {
  return std::make_shared<RowKernels>(gpu, *gpu->load(std::array{emit_row_kernels()}).front());
}

}  // namespace flashjit::detail
