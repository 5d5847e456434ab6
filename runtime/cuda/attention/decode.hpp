#pragma once

#include "runtime/cuda/attention/persistent_kernel.hpp"
#include "runtime/cuda/attention/rows.hpp"

namespace flashjit::detail {

/// The launches of one decoding call: append, attend, and join the splits.
class DecodePass {
 public:
  DecodePass(std::shared_ptr<Gpu> gpu, PersistentKernel kernel, RowKernels rows,
             const Module& append, const Analysis& analysis, bool batch_invariant);

  [[nodiscard]] std::size_t workspace_bytes(const DecodeCall& call) const;
  void run(const DecodeCall& call, void* workspace, Stream stream) const;

 private:
  /// Zero if they are left to `item_shape`.
  [[nodiscard]] int fixed_splits(const DecodeCall& call) const;
  [[nodiscard]] ItemShape item_shape(const DecodeCall& call) const;
  /// Where the splits' results start, after the kernel's scratch and the rotated queries.
  [[nodiscard]] std::size_t parts_offset(const DecodeCall& call) const;
  /// Writes the call's new rows to its cache, and with a rotary embedding its rotated queries to
  /// `rotated_q`, in q's type. Launches nothing if there is neither.
  void append(const DecodeCall& call, const fj::Rows& rotated_q, Stream stream) const;

  std::shared_ptr<Gpu> gpu_;
  PersistentKernel kernel_;
  RowKernels rows_;
  Kernel append_;
  bool mask_reads_head_;
  bool batch_invariant_;
};

}  // namespace flashjit::detail
