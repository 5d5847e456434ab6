#pragma once

#include <optional>

#include "runtime/cuda/attention/mask.hpp"
#include "runtime/cuda/attention/persistent_kernel.hpp"
#include "runtime/cuda/attention/query_gathering.hpp"
#include "runtime/cuda/attention/rows.hpp"

namespace flashjit::detail {

/// The launches of one forward call.
class ForwardPass {
 public:
  /// `rows` is needed only for fp8 values, which may be column-major.
  ForwardPass(std::shared_ptr<Gpu> gpu, PersistentKernel kernel, MaskKernels mask,
              std::optional<RowKernels> rows, std::optional<QueryGathering> gathering)
      : gpu_(std::move(gpu)),
        kernel_(std::move(kernel)),
        mask_(std::move(mask)),
        rows_(std::move(rows)),
        gathering_(std::move(gathering)) {}

  [[nodiscard]] std::size_t workspace_bytes(const ForwardCall& call) const;
  void run(const ForwardCall& call, void* workspace, Stream stream) const;

  /// The same for the backward pass, which has made the mask's table and may need residuals.
  [[nodiscard]] std::size_t bytes_without_mask(const ForwardCall& call) const;
  void run(const ForwardCall& call, const fj::MaskTable& table, const fj::IfLarge& only_if,
           void* workspace, Stream stream) const;

 private:
  /// Where a row-major copy of V starts, after the tile counter and the kernel's own part.
  [[nodiscard]] std::size_t values_offset(const ForwardCall& call) const;

  std::shared_ptr<Gpu> gpu_;
  PersistentKernel kernel_;
  MaskKernels mask_;
  std::optional<RowKernels> rows_;
  std::optional<QueryGathering> gathering_;
};

}  // namespace flashjit::detail
