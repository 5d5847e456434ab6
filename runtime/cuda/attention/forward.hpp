#pragma once

#include <optional>

#include "runtime/cuda/attention/persistent_kernel.hpp"
#include "runtime/cuda/attention/rows.hpp"

namespace flashjit::detail {

/// The launches of one forward call.
class ForwardPass {
 public:
  /// `rows` is needed only for fp8 values, which may be column-major.
  ForwardPass(std::shared_ptr<Gpu> gpu, PersistentKernel kernel, std::optional<RowKernels> rows)
      : gpu_(std::move(gpu)), kernel_(std::move(kernel)), rows_(std::move(rows)) {}

  [[nodiscard]] std::size_t workspace_bytes(const ForwardCall& call) const;
  void run(const ForwardCall& call, void* workspace, Stream stream,
           const fj::IfLarge& only_if = {}) const;

 private:
  /// Where a row-major copy of V starts, after the kernel's scratch and its family's.
  [[nodiscard]] std::size_t values_offset(const ForwardCall& call) const;

  std::shared_ptr<Gpu> gpu_;
  PersistentKernel kernel_;
  std::optional<RowKernels> rows_;
};

}  // namespace flashjit::detail
