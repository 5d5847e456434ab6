#pragma once

#include "runtime/cuda/attention/persistent_kernel.hpp"
#include "runtime/cuda/attention/rows.hpp"

namespace flashjit::detail {

/// One of decoding's attention kernels, and the join of its splits.
class CacheAttention {
 public:
  CacheAttention(PersistentKernel kernel, RowKernels rows, bool batch_invariant);

  [[nodiscard]] const PersistentKernel& kernel() const { return kernel_; }
  /// Those that one tile holds.
  [[nodiscard]] int tile_queries(const fj::Problem& problem) const;
  /// For the splits of this call and of any smaller one.
  [[nodiscard]] std::size_t splits_bytes(const DecodeCall& call) const;

  /// Attends for the requests with so many `queries`. `workspace` starts with the kernel's counter.
  void run(const DecodeCall& call, fj::Interval queries, void* workspace, char* splits,
           Stream stream) const;

 private:
  [[nodiscard]] ItemShape item_shape(const fj::Problem& problem) const;
  /// All but the places in the workspace.
  [[nodiscard]] fj::Splitting splitting(const DecodeCall& call) const;
  [[nodiscard]] std::size_t part_rows(const DecodeCall& call, const fj::Splitting& rule) const;

  PersistentKernel kernel_;
  RowKernels rows_;
  bool batch_invariant_;
};

}  // namespace flashjit::detail
