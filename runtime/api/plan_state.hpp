#pragma once

#include <cstddef>
#include <memory>
#include <span>

#include "generator/request.hpp"
#include "runtime/arguments/translate.hpp"
#include "runtime/backend/device.hpp"

namespace flashjit::detail {

/// Refuses a workspace that is misaligned or has fewer than `needed` bytes.
void check_workspace(Workspace workspace, std::size_t needed);

struct PlanState {
  std::shared_ptr<Device> device;
  Analysis analysis;
  Shape shape;  ///< with its defaults filled in
  PlanOptions options;
  Translator translator;
  std::shared_ptr<const Executable> executable;
  std::size_t workspace_bytes = 0;

  /// Plan's calls, which the C interface makes with lists of its own.
  template <class Arguments>
  void run(const Arguments& arguments, const BindingLists& lists, Workspace workspace,
           Stream stream) const {
    device->report_faults();
    const auto call = translator.translate(arguments, lists);
    if (call.is_empty()) return;
    check_workspace(workspace, executable->workspace_bytes(call));
    device->check_residence("the workspace", workspace.data);
    executable->run(call, workspace.data, stream);
  }
  [[nodiscard]] std::size_t mask_bytes(const ForwardArguments& arguments,
                                       const BindingLists& lists) const;
  [[nodiscard]] PreparedMask prepare_mask(const ForwardArguments& arguments,
                                          const BindingLists& lists, Workspace memory,
                                          Stream stream) const;
};

inline const PlanState& state_of(const Plan& plan) { return Internals::state(plan); }

/// A plan with just these options, whatever has been tuned. `shape` has its defaults filled in.
Plan plan_untuned(const std::shared_ptr<Device>& device, const Variant& variant, const Shape& shape,
                  const PlanOptions& options);

/// Engine::merge, which the C interface calls with parts of its own.
void merge(Device& device, const MergeArguments& arguments, std::span<const Partial> parts,
           Stream stream);

}  // namespace flashjit::detail
