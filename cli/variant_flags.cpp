#include "variant_flags.hpp"

#include <algorithm>
#include <limits>

#include "files.hpp"
#include "flashjit/dsl.hpp"

namespace flashjit::cli {
namespace {

int narrow(std::string_view what, std::int64_t value) {
  using Limits = std::numeric_limits<int>;
  return static_cast<int>(within(what, value, Limits::min(), Limits::max()));
}

/// Applies `change` for a tensor that the file may hold, and blames that tensor for a refusal.
template <class Change>
void follow(const Tensors& file, const std::string& name, Change change) {
  const auto found = file.find(name);
  if (found == file.end()) return;
  const HostTensor& tensor = found->second;
  try {
    if (tensor.shape.size() != 3 && tensor.shape.size() != 4) {
      refuse("expected 4 axes, or 3 for packed sequences");
    }
    change(tensor, narrow("the head size", tensor.shape.back()));
  } catch (const InvalidArgument& error) {
    refuse("{} is {} {}: {}", name, name_of(tensor.dtype), text_of(tensor.shape), error.what());
  }
}

Variant defaults_from(const ProblemFlags& flags, const Tensors& file) {
  Variant variant = Variant().sinks(file.contains("sinks"));
  if (flags.lengths || file.contains("cu_seqlens_q")) variant = variant.layout(Layout::thd);
  follow(file, "q",
         [&](const HostTensor& q, int size) { variant = variant.dtype(q.dtype).head_dim(size); });
  follow(file, "v", [&](const HostTensor&, int size) { variant = variant.value_head_dim(size); });
  return variant;
}

Variant read_variant(const std::string& path, const Variant& defaults) {
  const std::string text = read_file(path);
  try {
    return Variant::from_json(text, defaults);
  } catch (const InvalidArgument& error) {
    refuse("{}: {}", path, error.what());
  }
}

}  // namespace

Variant variant_from(const ProblemFlags& flags, const Tensors& file) {
  Variant variant = defaults_from(flags, file);
  if (flags.variant) variant = read_variant(*flags.variant, variant);
  if (flags.dtype) variant = variant.dtype(parse_dtype(*flags.dtype));
  if (flags.head_dim) variant = variant.head_dim(narrow("--head-dim", *flags.head_dim));
  if (flags.value_head_dim) {
    variant = variant.value_head_dim(narrow("--value-head-dim", *flags.value_head_dim));
  }
  if (flags.layout) variant = variant.layout(parse_layout(*flags.layout));
  if (flags.mask) variant = variant.mask(*flags.mask);
  if (flags.score) variant = variant.score(*flags.score);
  if (flags.scale) variant = variant.scale(*flags.scale);
  if (flags.softmax) {
    const auto kind = parse_choice("--softmax", *flags.softmax, {"exp2", "exp"});
    variant = variant.softmax(static_cast<Softmax>(kind));
  }
  if (flags.sinks) variant = variant.sinks(true);
  if (flags.dropout) variant = variant.dropout(*flags.dropout);
  return variant;
}

std::vector<ScalarBinding> scalars_from(const ProblemFlags& flags, const Variant& variant) {
  const std::vector<Scalar> declared = variant.scalars();
  std::vector<ScalarBinding> bindings;
  for (const auto& [name, text] : parse_assignments("--scalar", flags.scalars)) {
    const auto scalar = std::ranges::find(declared, name, &Scalar::name);
    if (scalar == declared.end()) refuse("--scalar sets '{}', which no expression uses", name);
    const std::string what = "--scalar " + name;
    if (scalar->type() == ValueType::real) {
      bindings.emplace_back(name, parse_real(what, text));
    } else {
      bindings.emplace_back(name, std::int64_t{narrow(what, parse_integer(what, text))});
    }
  }
  return bindings;
}

PlanOptions options_from(const ProblemFlags& flags, const Tensors& inputs) {
  if (!flags.backward && (flags.backward_form || !flags.gradients.empty())) {
    refuse("{} needs the backward pass; add --backward (for emit, --pass backward)",
           flags.backward_form ? "--backward-form" : "--grad");
  }
  const auto form = parse_choice("--backward-form", flags.backward_form.value_or("auto"),
                                 {"auto", "fused", "split"});
  PlanOptions options{.backward = flags.backward,
                      .backward_form = static_cast<BackwardForm>(form),
                      .deterministic = flags.deterministic};
  for (const std::string& name : flags.gradients) {
    const auto input = inputs.find(name);
    const std::int64_t elements = input == inputs.end() ? 0 : input->second.view().num_elements();
    options.input_gradients.push_back({name, elements});
  }
  for (const auto& [name, text] : parse_assignments("--config", flags.config)) {
    options.config[name] = narrow("--config " + name, parse_integer("--config " + name, text));
  }
  return options;
}

}  // namespace flashjit::cli
