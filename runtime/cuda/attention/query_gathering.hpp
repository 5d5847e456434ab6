#pragma once

#include <memory>

#include "runtime/cuda/attention/persistent_kernel.hpp"

namespace flashjit::detail {

/// Drives a forward kernel that gathers queries, a chunk of the lists at a time: sorts their
/// entries by block of keys, finds a partial result for each, and joins those.
class QueryGathering {
 public:
  /// `module` is the attention kernel's.
  QueryGathering(std::shared_ptr<Gpu> gpu, const Module& module);

  [[nodiscard]] static std::size_t workspace_bytes(const PersistentKernel& kernel,
                                                   const fj::Problem& problem);
  /// `workspace` starts with the tile counter, and `own` has the bytes above.
  void run(const PersistentKernel& kernel, fj::ForwardParameters p, const Bindings& bindings,
           void* workspace, char* own, Stream stream) const;

 private:
  std::shared_ptr<Gpu> gpu_;
  Kernel count_entries_, make_items_, place_entries_, join_entries_;
};

}  // namespace flashjit::detail
