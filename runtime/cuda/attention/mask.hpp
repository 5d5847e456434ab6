#pragma once

#include <memory>

#include "runtime/cuda/attention/mask_layout.hpp"
#include "runtime/cuda/gpu.hpp"

namespace flashjit::detail {

/// Launches the kernels that fill a mask's table.
class MaskKernels : public MaskLayout {
 public:
  /// `module` is null if there is no residual, or the plan only decodes.
  MaskKernels(std::shared_ptr<Gpu> gpu, const Module* module, const Analysis& analysis);

  fj::MaskTable prepare(const fj::Problem& problem, const Bindings& bindings, Workspace memory,
                        MaskReaders readers, Stream stream) const;

  /// Whether the call brings a table, which has both readers'.
  [[nodiscard]] bool is_prepared(const auto& call) const {
    return call.prepared_mask.data != nullptr && can_be_prepared();
  }
  /// What a pass needs for its own.
  [[nodiscard]] std::size_t bytes_for(const auto& call, MaskReaders readers) const {
    return is_prepared(call) ? 0 : workspace_bytes(call.problem, call.bindings, readers);
  }
  /// The call's, or else one that this prepares in `memory`.
  fj::MaskTable table_for(const auto& call, char* memory, MaskReaders readers,
                          Stream stream) const {
    if (is_prepared(call))
      return lay_out(call.problem, call.bindings, call.prepared_mask).walk.mask;
    readers.are_own = true;
    return prepare(call.problem, call.bindings, {memory, bytes_for(call, readers)}, readers,
                   stream);
  }

 private:
  std::shared_ptr<Gpu> gpu_;
  Kernel summarise_, classify_, evaluate_;
};

}  // namespace flashjit::detail
