#include "runtime/arguments/binder.hpp"

#include <algorithm>
#include <array>
#include <cmath>
#include <limits>

#include "support/fail.hpp"

namespace flashjit::detail {
namespace {

constexpr std::int64_t kIntMax = std::numeric_limits<int>::max();
constexpr std::int64_t kIntMin = std::numeric_limits<int>::min();

std::string quoted_list(std::span<const std::string> names) {
  std::string text;
  for (const std::string& name : names)
    text += fmt::format("{}'{}'", text.empty() ? "" : ", ", name);
  return text;
}

/// For each of `names` its value, if any. `member` is the list's name among the arguments.
template <std::size_t Capacity, class Value>
std::array<std::optional<Value>, Capacity> match(std::string_view member, BindingList<Value> given,
                                                 std::span<const std::string> names) {
  std::array<std::optional<Value>, Capacity> found;
  for (std::size_t i = 0; i < given.size(); ++i) {
    const auto [name, value] = given[i];
    const std::size_t place = std::ranges::find(names, name) - names.begin();
    if (place == names.size()) {
      fail("{} has '{}', which the plan does not know; expected {}", member, name,
           names.empty() ? "none" : quoted_list(names));
    }
    if (found[place]) fail("{} has '{}' twice; expected it once", member, name);
    found[place] = value;
  }
  return found;
}

fj::ScalarValue integer_value(const std::string& name, const Number& number, std::int64_t least,
                              std::int64_t greatest) {
  const double value = std::visit([](auto x) { return static_cast<double>(x); }, number);
  if (value != std::floor(value) || value < static_cast<double>(least) ||
      value > static_cast<double>(greatest)) {
    fail("the scalar '{}' is {}; expected an integer from {} to {}", name,
         std::visit([](auto x) { return fmt::format("{}", x); }, number), least, greatest);
  }
  return {.integer = static_cast<int>(value)};
}

fj::ScalarValue scalar_value(const std::string& name, ValueType type, const Number& number) {
  if (type == ValueType::boolean) return integer_value(name, number, 0, 1);
  if (type == ValueType::integer) return integer_value(name, number, kIntMin, kIntMax);
  const double value = std::visit([](auto x) { return static_cast<double>(x); }, number);
  if (!std::isinf(value) && !(std::abs(value) <= std::numeric_limits<float>::max())) {
    fail("the scalar '{}' is {}; expected a number that fp32 holds", name, value);
  }
  return {.real = static_cast<float>(value)};
}

fj::InputView single_element(const void* data) {
  fj::InputView view{data, {}, {}};
  std::ranges::fill(view.sizes, 1);
  return view;
}

fj::InputView input_view(const Views& views, const Input& input, const std::string& label,
                         const Tensor& tensor) {
  views.check_memory(label, tensor);
  fj::InputView view = single_element(tensor.data);
  for (int axis = 0; axis < input.rank(); ++axis) {
    if (tensor.shape[axis] < 1 || tensor.shape[axis] > kIntMax) {
      fail("{} has the shape {}; expected from 1 to {} entries along each axis", label,
           shape_text(tensor), kIntMax);
    }
    view.sizes[axis] = static_cast<int>(tensor.shape[axis]);
    view.strides[axis] = tensor.shape[axis] > 1 ? tensor.strides[axis] : 0;
  }
  return view;
}

}  // namespace

Binder::Binder(const Analysis& analysis, std::span<const InputGradient> gradients)
    : inputs_(analysis.inputs) {
  if (inputs_.size() > fj::kMaxInputs || analysis.scalars.size() > fj::kMaxScalars) {
    fail("the variant has {} inputs and {} scalars; expected at most {} and {}", inputs_.size(),
         analysis.scalars.size(), fj::kMaxInputs, fj::kMaxScalars);
  }
  for (const Input& input : inputs_) {
    input_names_.push_back(input.name());
    input_labels_.push_back(fmt::format("the input '{}'", input.name()));
  }
  for (const Scalar& scalar : analysis.scalars) {
    scalar_names_.push_back(scalar.name());
    ScalarSlot& slot = scalars_.emplace_back(ScalarSlot{scalar.type(), {}});
    if (const std::optional<Number> fallback = scalar.fallback()) {
      slot.fallback = scalar_value(scalar.name(), scalar.type(), *fallback);
    }
  }
  for (std::size_t i = 0; i < gradients.size(); ++i) {
    gradient_names_.push_back(gradients[i].name);
    gradients_.push_back({analysis.gradient_inputs.at(i), gradients[i].max_elements,
                          fmt::format("the gradient of '{}'", gradients[i].name)});
  }
}

void Binder::bind_inputs(const Views& views, BindingList<Tensor> given, const fj::Problem& problem,
                         Bindings& bindings) const {
  const auto found = match<fj::kMaxInputs>("inputs", given, input_names_);
  const bool no_pairs = problem.batch == 0 || problem.q.rows == 0 || problem.kv.rows == 0;
  for (std::size_t i = 0; i < inputs_.size(); ++i) {
    const Input& input = inputs_[i];
    const std::string& label = input_labels_[i];
    if (!found[i]) {
      fail("{} is missing; expected a tensor of {} and rank {} in inputs", label,
           name_of(input.dtype()), input.rank());
    }
    const Tensor& tensor = *found[i];
    check_type(label, tensor, input.dtype(), input.dtype(), ", as the variant declares");
    if (tensor.rank != input.rank()) {
      fail("{} has the shape {}; expected rank {}", label, shape_text(tensor), input.rank());
    }
    const bool empty = tensor.num_elements() == 0;
    if (empty && !no_pairs) {
      fail("{} has the shape {}; expected at least one element", label, shape_text(tensor));
    }
    bindings.inputs[i] =
        empty ? single_element(views.placeholder()) : input_view(views, input, label, tensor);
  }
}

void Binder::bind_scalars(BindingList<Number> given, Bindings& bindings) const {
  const auto found = match<fj::kMaxScalars>("scalars", given, scalar_names_);
  for (std::size_t i = 0; i < scalars_.size(); ++i) {
    const ScalarSlot& slot = scalars_[i];
    if (found[i]) {
      bindings.scalars[i] = scalar_value(scalar_names_[i], slot.type, *found[i]);
    } else if (slot.fallback) {
      bindings.scalars[i] = *slot.fallback;
    } else {
      fail("the scalar '{}' is missing and has no fallback; expected a value in scalars",
           scalar_names_[i]);
    }
  }
}

void Binder::bind_gradients(const Views& views, BindingList<Tensor> given,
                            BindingList<Tensor> inputs, BackwardCall& call) const {
  const auto found = match<fj::kMaxInputs>("dinputs", given, gradient_names_);
  const auto bound = match<fj::kMaxInputs>("inputs", inputs, input_names_);
  for (std::size_t i = 0; i < gradients_.size(); ++i) {
    const GradientSlot& slot = gradients_[i];
    if (!found[i]) {
      fail("{} is missing; expected it in dinputs, as PlanOptions::input_gradients asks for it",
           slot.label);
    }
    const Tensor& gradient = *found[i];
    const Tensor& input = bound[slot.input].value();
    const bool may_round = size_of(input.dtype) == 2 && !call.accumulate.inputs;
    check_type(slot.label, gradient, fp32, may_round ? input.dtype : fp32);
    if (gradient.rank != input.rank ||
        !std::equal(input.shape.begin(), input.shape.begin() + input.rank,
                    gradient.shape.begin())) {
      fail("{} has the shape {}; expected the input's, {}", slot.label, shape_text(gradient),
           shape_text(input));
    }
    const std::int64_t count = gradient.num_elements();
    if (count > 0) {
      views.check_memory(slot.label, gradient);
      check_contiguous(slot.label, gradient);
    }
    call.dinputs[slot.input] = {
        static_cast<float*>(count > 0 ? gradient.data : views.placeholder()), count,
        float_type(gradient.dtype)};
  }
}

void Binder::bind_placeholders(const Views& views, Bindings& bindings) const {
  fj::InputView view = single_element(views.placeholder());
  std::ranges::fill(view.strides, 1);  // as if it differed along every axis
  std::fill_n(bindings.inputs, inputs_.size(), view);
}

void Binder::bind_largest_gradients(const Views& views, BackwardCall& call) const {
  for (const GradientSlot& slot : gradients_) {
    call.dinputs[slot.input] = {static_cast<float*>(views.placeholder()), slot.max_elements,
                                float_type(inputs_[slot.input].dtype())};
  }
}

}  // namespace flashjit::detail
