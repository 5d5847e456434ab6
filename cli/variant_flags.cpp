#include "variant_flags.hpp"

#include <algorithm>
#include <limits>

#include "files.hpp"
#include "flashjit/dsl.hpp"

namespace flashjit::cli {
namespace {

int narrow(std::string_view what, std::int64_t value) {
  using Limits = std::numeric_limits<int>;
  return within(what, value, Limits::min(), Limits::max());
}

/// Applies `change` for a tensor that the file may hold, and blames that tensor for a refusal.
template <class Change>
void follow(const Tensors& file, const std::string& name, Change change) {
  const auto found = file.find(name);
  if (found == file.end()) return;
  const HostTensor& tensor = found->second;
  require_usable(tensor);
  try {
    if (tensor.shape.size() != 3 && tensor.shape.size() != 4) {
      fail("expected 4 axes, or 3 for packed sequences");
    }
    change(tensor, narrow("the head size", tensor.shape.back()));
  } catch (const InvalidArgument& error) {
    fail("{} is {} {}: {}", name, name_of(tensor.dtype), text_of(tensor.shape), error.what());
  }
}

Variant defaults_from(const ProblemFlags& flags, const Tensors& file) {
  Variant variant = Variant().sinks(file.contains("sinks"));
  if (flags.lengths || file.contains("cu_seqlens_q")) variant = variant.layout(Layout::thd);
  follow(file, "q",
         [&](const HostTensor& q, int size) { variant = variant.dtype(q.dtype).head_dim(size); });
  // A type is set only where it differs, so that it otherwise follows --dtype.
  follow(file, flags.decode ? "k_cache" : "k", [&](const HostTensor& k, int) {
    if (is_fp8(k.dtype) && k.dtype != variant.key_dtype()) variant = variant.key_dtype(k.dtype);
  });
  follow(file, flags.decode ? "v_cache" : "v", [&](const HostTensor& v, int size) {
    variant = variant.value_head_dim(size);
    if (is_fp8(variant.key_dtype()) && !is_fp8(v.dtype)) variant = variant.value_dtype(v.dtype);
  });
  return variant;
}

Variant read_variant(const std::string& path, const Variant& defaults) {
  const std::string text = read_json_file(path);
  try {
    return Variant::from_json(text, defaults);
  } catch (const InvalidArgument& error) {
    fail("{}: {}", path, error.what());
  }
}

Variant with_block_size(const Variant& variant, std::string_view text) {
  const std::vector<std::string> sizes = split(text, ',');
  if (sizes.empty() || sizes.size() > 2) {
    fail("--block-size has {} numbers; expected Q,KV or one for both", sizes.size());
  }
  const auto size = [](const std::string& word) {
    return narrow("--block-size", parse_integer("--block-size", word));
  };
  return variant.block_size(size(sizes.front()), size(sizes.back()));
}

void check_decoding_flags(const ProblemFlags& flags) {
  if (flags.decode && flags.backward) fail("decoding has no backward pass; leave out --backward");
  const auto require_decode = [&](std::string_view flag, bool given) {
    if (given && !flags.decode) fail("{} needs --decode (for emit, --pass decode)", flag);
  };
  require_decode("--page-size", flags.page_size.has_value());
  require_decode("--cache-lengths", flags.cache_lengths.has_value());
  require_decode("--append", flags.append);
  require_decode("--rotary", flags.rotary.has_value());
  require_decode("--hold-queries", flags.hold_queries);
  require_decode("--splits", flags.splits.has_value());
  require_decode("--batch-invariant", flags.batch_invariant);
}

}  // namespace

Variant variant_from(const ProblemFlags& flags, const Tensors& file) {
  Variant variant = defaults_from(flags, file);
  if (flags.variant) variant = read_variant(*flags.variant, variant);
  if (flags.dtype) variant = variant.dtype(parse_dtype(*flags.dtype));
  if (flags.key_dtype) variant = variant.key_dtype(parse_dtype(*flags.key_dtype));
  if (flags.value_dtype) variant = variant.value_dtype(parse_dtype(*flags.value_dtype));
  if (flags.values_in_keys) variant = variant.values_in_keys(true);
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
  if (flags.max_score) variant = variant.max_score(true);
  if (flags.dropout) variant = variant.dropout(*flags.dropout);
  if (flags.block_size) variant = with_block_size(variant, *flags.block_size);
  if (variant.block_size().q != 0 && file.contains("full_indices")) {
    variant = variant.full_blocks(true);
  }
  return variant;
}

std::vector<ScalarBinding> scalars_from(const ProblemFlags& flags, const Variant& variant) {
  const std::vector<Scalar> declared = variant.scalars();
  std::vector<ScalarBinding> bindings;
  for (const auto& [name, text] : parse_assignments("--scalar", flags.scalars)) {
    const auto scalar = std::ranges::find(declared, name, &Scalar::name);
    if (scalar == declared.end()) fail("--scalar sets '{}', which no expression uses", name);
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
    fail("{} needs the backward pass; add --backward (for emit, --pass backward)",
         flags.backward_form ? "--backward-form" : "--grad");
  }
  check_decoding_flags(flags);
  const auto form = parse_choice("--backward-form", flags.backward_form.value_or("auto"),
                                 {"auto", "fused", "split"});
  PlanOptions options{.forward = !flags.decode,
                      .backward = flags.backward,
                      .backward_form = static_cast<BackwardForm>(form),
                      .deterministic = flags.deterministic,
                      .decode = flags.decode,
                      .num_splits = within("--splits", flags.splits.value_or(0), 0, 256),
                      .batch_invariant = flags.batch_invariant,
                      .kernels = static_cast<Kernels>(parse_choice(
                          "--kernels", flags.kernels.value_or("auto"), {"auto", "portable"})),
                      .allow_tf32 = flags.allow_tf32};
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
