#pragma once

#include <cstddef>
#include <memory>

#include "runtime/device.hpp"
#include "runtime/translate.hpp"

namespace flashjit::detail {

struct PlanState {
  std::shared_ptr<Device> device;
  Analysis analysis;
  Shape shape;  ///< with its defaults filled in
  PlanOptions options;
  Translator translator;
  std::shared_ptr<const Executable> executable;
  std::size_t workspace_bytes = 0;
};

/// Checks `shape` and fills in its defaults. Every extent of the result is at least 1.
Shape complete_shape(const Shape& shape);

/// Checks `options`, and analyses `variant` for the passes and gradients that they ask for.
Analysis analyse_for_plan(const Variant& variant, const PlanOptions& options);

/// Refuses a workspace that is misaligned or has fewer than `needed` bytes.
void check_workspace(Workspace workspace, std::size_t needed);

}  // namespace flashjit::detail
