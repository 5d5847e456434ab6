#pragma once

#include <memory>

#include "runtime/backend/device.hpp"
#include "runtime/cuda/gpu.hpp"
#include "templates/common/parameters.cuh"

namespace flashjit::detail {

/// Of a kernel that gives each row its lanes.
int row_blocks(const RowExtents& extents);

/// Of the blocks that compare `count` things with each other; see fj::for_each_square.
int checking_blocks(std::int64_t count);

/// Launches the kernels of templates/common/rows.cuh and append_slots.cuh.
class RowKernels final : public RowOperations {
 public:
  RowKernels(std::shared_ptr<Gpu> gpu, const Module& module);

  void merge(const MergeCall& call, Stream stream) const override;
  void append(const SlotAppendCall& call, Stream stream) const override;
  void move(const MoveCall& call, Stream stream) const override;
  void row_delta(const DeltaCall& call, Stream stream) const override;
  void audit(const fj::AuditCall& call, Stream stream) const override;
  void move_all(fj::MoveCalls calls, Stream stream) const override;
  void prepare_backward(fj::PrepareCall call, Stream stream) const;
  void sum_sink_gradient(const fj::SinkGradientCall& call, Stream stream) const;
  /// With blocks for so many notes at a time.
  void join_splits(const fj::JoinCall& call, int notes, Stream stream) const;
  void transpose_bytes(const fj::TransposeCall& call, Stream stream) const;
  void end_gradient(const fj::GradientEndCall& call, Stream stream) const;

 private:
  void launch(const Kernel& kernel, std::int64_t threads, const void* call, Stream stream) const;

  std::shared_ptr<Gpu> gpu_;
  Kernel merge_, append_, move_, prepare_backward_, sum_sink_gradient_, join_splits_,
      transpose_bytes_, end_gradient_, audit_;
};

}  // namespace flashjit::detail
