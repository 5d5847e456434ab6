#pragma once

#include <memory>

#include "runtime/backend/call.hpp"
#include "runtime/cuda/gpu.hpp"

namespace flashjit::detail {

/// Launches the kernel of templates/common/append.cuh, whose unit is emit_append_kernel().
class AppendKernel {
 public:
  AppendKernel(std::shared_ptr<Gpu> gpu, std::shared_ptr<const Module> module);

  /// Writes the call's new rows to its cache, and with a rotary embedding its rotated queries to
  /// `rotated_q`, in q's type. Launches nothing if there is neither. `value_dim` is 0 without V.
  void run(const DecodeCall& call, int head_dim, int value_dim, const fj::Rows& rotated_q,
           Stream stream) const;

 private:
  std::shared_ptr<Gpu> gpu_;
  std::shared_ptr<const Module> module_;
  Kernel append_;
};

}  // namespace flashjit::detail
