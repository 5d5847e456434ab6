// Which kernels a plan has, and of which family.
#include "generator/config.hpp"

#include <algorithm>

#include "generator/analysis/hidden_scores.hpp"
#include "generator/analysis/parts.hpp"
#include "generator/expr/node.hpp"
#include "generator/family.hpp"
#include "generator/shape_class.hpp"
#include "support/environment.hpp"
#include "support/fail.hpp"
#include "support/quote.hpp"

namespace flashjit::detail {

extern const Family kPortableFamily, kHopperFamily;

namespace {

using enum KernelKind;

/// The first that suits a kernel gets it, and the portable family gets the rest.
constexpr std::array kFamilies{&kHopperFamily};

bool forces_portable(const PlanOptions& options) {
  if (options.kernels == Kernels::portable) return true;
  const std::string word = environment_word("FLASHJIT_KERNELS");
  if (!word.empty() && word != "auto" && word != "portable") {
    fail("FLASHJIT_KERNELS is '{}'; expected auto or portable", environment("FLASHJIT_KERNELS"));
  }
  return word == "portable";
}

std::int64_t per_sequence(std::int64_t count, const Variant& variant, const Shape& shape) {
  return variant.layout() == Layout::thd ? count / shape.batch : count;
}

const Family& family_of(const KernelSpec& spec, const Workload& work, const PlanOptions& options) {
  if (forces_portable(options)) return kPortableFamily;
  const auto lacks_override = [&](const Family& family) {
    return find_unknown(options.config, settings_of(spec.role(), family.table()),
                        fmt::format("{}.", name_of(spec.role()))) != nullptr;
  };
  for (const Family* family : kFamilies) {
    const Suitability suits = family->suitability(spec, work);
    if (suits == Suitability::never) continue;
    // Overrides that suit one shape must not be refused at another.
    if (suits == Suitability::always || lacks_override(kPortableFamily) ||
        (suits == Suitability::at_this_shape && !lacks_override(*family))) {
      return *family;
    }
  }
  return kPortableFamily;
}

bool has_tanh(const Expr& expr) {
  return std::ranges::any_of(topological_order({&expr, 1}),
                             [](const Expr& part) { return node_of(part).op == Op::tanh; });
}

bool gathers(const Expr& score) {
  const Axes axes({&score, 1});
  return std::ranges::any_of(topological_order({&score, 1}), [&](const Expr& part) {
    return node_of(part).op == Op::load && place_of(part, axes) >= Place::separable;
  });
}

bool may_rise(const Analysis& analysis) {
  const auto parts = parts_of_score(analysis.variant.score(), true);
  const bool by_distance = parts.is_bulky || std::ranges::count(parts.parts, Place::diagonal,
                                                                &ScoreParts::Part::place) != 0;
  return by_distance && same(analysis.tiles.band.diagonal_max, Band{}.diagonal_max);
}

/// Whether each request of a decoding batch gets the kernel that its own queries call for.
bool sorts_requests(const Analysis& analysis, const PlanOptions& options) {
  return !analysis.gathers_keys() &&
         (analysis.variant.layout() == Layout::thd || options.batch_invariant);
}

bool heads_share_steps(const Variant& variant) {
  return variant.dropout() == 0 && !depends_on(variant.mask(), Variable::head);
}

std::int64_t packed_rows(const Analysis& analysis, const Shape& shape, const PlanOptions& options) {
  const std::int64_t group = shape.heads / shape.kv_heads;
  if (analysis.gathers_keys()) return heads_share_steps(analysis.variant) ? group : 1;
  return group * (sorts_requests(analysis, options) ? 1 : shape.seq_q);
}

Workload workload_of(const Analysis& analysis, const Shape& shape, const PlanOptions& options) {
  const Variant& variant = analysis.variant;
  return {.queries = per_sequence(shape.seq_q, variant, shape),
          .keys = per_sequence(shape.seq_k, variant, shape),
          .packed_rows = packed_rows(analysis, shape, options),
          .group = shape.heads / shape.kv_heads,
          .packed = variant.layout() == Layout::thd,
          .banded = !with_hidden_scores(analysis).has_residual() && !analysis.has_lists(),
          .sparse = analysis.has_residual() || analysis.has_lists() || analysis.has_window(),
          .windowed = analysis.has_window(),
          .busy = analysis.has_score_function() || variant.dropout() > 0,
          .unsteady = variant.dropout() > 0 || may_rise(analysis),
          .capped = has_tanh(variant.score()),
          .gathers = gathers(variant.score()),
          .trains = !analysis.gradient_inputs.empty()};
}

KernelTypes types_of(const Variant& variant, KernelKind kind) {
  KernelTypes types{variant.dtype(),        variant.key_dtype(), variant.value_dtype(),
                    variant.output_dtype(), variant.dtype(),     variant.value_dtype()};
  // fp8 weights would lose the small probabilities, and the fp8 tensor cores' short accumulators
  // the long sums. fp16 is what fp8 widens to in one instruction.
  if (size_of(types.value) == 1) types.weight = fp16;
  if (kind == KernelKind::decode && size_of(types.query) == 1) types.score = fp16;
  return types;
}

KernelSpec spec_of(KernelKind kind, const Analysis& analysis, const PlanOptions& options,
                   const Architecture& architecture) {
  const Variant& variant = analysis.variant;
  const bool skips = kind != KernelKind::decode && with_hidden_scores(analysis).tiles.only_skips;
  const bool may_stage = kind != KernelKind::decode && !analysis.gathers_keys();
  return {.architecture = architecture,
          .kind = kind,
          .types = types_of(variant, kind),
          .head_dim = variant.head_dim(),
          .value_dim = variant.value_head_dim(),
          .values_in_keys = variant.values_in_keys(),
          .masked = analysis.has_mask() || analysis.has_lists(),
          .heads_share_steps = heads_share_steps(variant),
          .tf32 = options.allow_tf32,
          .block_size = variant.block_size(),
          .tile_element_bytes = may_stage ? tile_element_bytes(variant.score()) : 0,
          .skips_hidden_scores = skips};
}

/// An override may be for any kernel, whichever passes the plan has.
void check_override_names(std::span<const KernelSpec> specs, const Workload& work,
                          const PlanOptions& options) {
  std::vector<KernelSetting> settings;
  for (const KernelSpec& spec : specs) {
    std::ranges::copy(settings_of(spec.role(), family_of(spec, work, options).table()),
                      std::back_inserter(settings));
  }
  if (const std::string* unknown = find_unknown(options.config, settings)) {
    std::string known;
    for (const KernelSetting& x : settings) known += (known.empty() ? "" : ", ") + x.name;
    fail("config: there is no setting {}; expected one of {}", in_quotes(*unknown), known);
  }
}

bool fuses(const KernelSpec& keys, const Workload& work, const PlanOptions& options) {
  // Additions to dQ can be ordered only where the band alone says which key tile comes before.
  const bool possible = !options.deterministic || work.banded;
  if (options.backward_form == BackwardForm::fused && !possible) {
    fail(
        "backward_form: 'fused' can be deterministic only with a mask that is a band, such as "
        "causal or a window, and no lists of blocks; use 'automatic' or 'split'");
  }
  return possible && options.backward_form != BackwardForm::split &&
         family_of(keys, work, options).fuses(keys, work, options);
}

/// With a list for each query there is one kernel. The one that gathers queries adds far less with
/// atomics, but only some families have it.
KernelSpec gathering_backward(KernelSpec spec, const Analysis& analysis, const Workload& work,
                              const PlanOptions& options) {
  spec.deterministic = options.deterministic;
  KernelSpec holding = spec;
  holding.gathers_queries = holding.fused = true;
  const bool may_hold = !options.deterministic && options.backward_form != BackwardForm::split &&
                        spec.heads_share_steps && analysis.gradient_inputs.empty();
  return may_hold && family_of(holding, work, options).fuses(holding, work, options) ? holding
                                                                                     : spec;
}

/// With few heads to a list, gathered keys would hardly be used before they are dropped. The kernel
/// that gathers queries needs a few of them for each block, and has no settings.
KernelSpec gathering_forward(KernelSpec spec, const Workload& work, const PlanOptions& options) {
  constexpr int kMostKeysForQuery = 32;
  KernelSpec holding = spec;
  holding.gathers_queries = true;
  const bool may_hold = spec.heads_share_steps && work.packed_rows <= kFewRows &&
                        work.keys <= kMostKeysForQuery * work.queries &&
                        find_unknown(options.config, {}, "forward.") == nullptr;
  return may_hold && &family_of(holding, work, options) != &kPortableFamily ? holding : spec;
}

}  // namespace

std::vector<KernelConfig> configure(const Analysis& analysis, const Shape& shape,
                                    const PlanOptions& options, const Architecture& architecture) {
  const Workload work = workload_of(analysis, shape_class(shape), options);
  const auto spec = [&](KernelKind kind) { return spec_of(kind, analysis, options, architecture); };
  std::array specs{spec(forward), spec(backward), spec(backward_dq), spec(decode), spec(decode)};
  auto& [forward_spec, keys_spec, dq_spec, decode_spec, prefill_spec] = specs;
  prefill_spec.prefill = true;
  if (analysis.gathers_keys()) keys_spec = gathering_backward(keys_spec, analysis, work, options);
  check_override_names(specs, work, options);
  if (analysis.gathers_keys()) forward_spec = gathering_forward(forward_spec, work, options);
  std::vector<KernelConfig> configs;
  const auto add = [&](const KernelSpec& kernel) {
    const KernelConfig& c =
        configs.emplace_back(family_of(kernel, work, options).configure(kernel, work, options));
    if (c.suits_lists(c.tile_queries, c.tile_keys)) return;
    fail(
        "config: the {} kernel's tiles are ({}, {}); expected divisors of the block_size, ({}, {})",
        name_of(c.role()), c.tile_queries, c.tile_keys, c.block_size.q, c.block_size.kv);
  };
  if (options.forward) add(forward_spec);
  if (options.backward && analysis.gathers_keys()) {
    add(keys_spec);
  } else if (options.backward) {
    KernelSpec keys = keys_spec;
    keys.fused = fuses(keys, work, options);
    keys.deterministic = options.deterministic && (keys.fused || !analysis.gradient_inputs.empty());
    dq_spec.tiles_by_queries = keys.tiles_by_queries = !keys.fused && !keys.exact_sums();
    add(keys);
    const bool passes_ds = configs.back().passes_ds;
    if (!keys.fused) add(dq_spec);
    if (passes_ds) add(spec(backward_ds));
  }
  if (options.decode) add(decode_spec);
  if (options.decode && sorts_requests(analysis, options)) {
    add(prefill_spec);
    if (configs.back().tile_queries <= configs.end()[-2].tile_queries) configs.pop_back();
  }
  return configs;
}

std::vector<Shape> representative_shapes() {
  return {{1, 1, 1, 1, kShortKeys},        {1, 1, 1, kLongKeys, kLongKeys},
          {1, 1, 1, 1, 2 * kLongKeys},     {1, 1, 1, kFewRows + 1, kShortKeys},
          {1, 1, 1, 1, kFewKeys},          {1, 1, 1, kLongKeys, kFewKeys},
          {1, 1, 1, kLongKeys, 1},         {1, 32, 1, 1, kShortKeys},
          {1, 128, 1, 1, kShortKeys},      {1, 2, 1, 1, kShortKeys},
          {1, 4, 1, 1, kShortKeys},        {1, 2, 1, kLongKeys, kLongKeys},
          {1, 4, 1, kLongKeys, kLongKeys}, {1, 8, 1, kLongKeys, kLongKeys}};
}

}  // namespace flashjit::detail
