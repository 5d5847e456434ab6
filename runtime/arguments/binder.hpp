#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "flashjit/plan.hpp"
#include "generator/analysis/analysis.hpp"
#include "runtime/arguments/binding_list.hpp"
#include "runtime/arguments/views.hpp"

namespace flashjit::detail {

/// Matches what a call binds by name to the inputs and scalars of a variant.
class Binder {
 public:
  Binder(const Analysis& analysis, std::span<const InputGradient> gradients);

  void bind_inputs(const Views& views, BindingList<Tensor> given, const fj::Problem& problem,
                   Bindings& bindings) const;
  void bind_scalars(BindingList<Number> given, Bindings& bindings) const;
  /// `inputs` have been through bind_inputs.
  void bind_gradients(const Views& views, BindingList<Tensor> given, BindingList<Tensor> inputs,
                      BackwardCall& call) const;

  /// For a call that is only measured: inputs of one element, and gradients of the planned sizes.
  void bind_placeholders(const Views& views, Bindings& bindings) const;
  void bind_largest_gradients(const Views& views, BackwardCall& call) const;

 private:
  struct ScalarSlot {
    ValueType type;
    std::optional<fj::ScalarValue> fallback;
  };
  struct GradientSlot {
    int input;
    std::int64_t max_elements;
    std::string label;
  };

  // Labels are the names that messages use, formatted once.
  std::vector<Input> inputs_;
  std::vector<std::string> input_names_;
  std::vector<std::string> input_labels_;
  std::vector<ScalarSlot> scalars_;
  std::vector<std::string> scalar_names_;
  std::vector<GradientSlot> gradients_;
  std::vector<std::string> gradient_names_;
};

}  // namespace flashjit::detail
