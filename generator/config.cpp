// Which kernels a plan has, of which family, and the caller's overrides of their settings.
#include "generator/config.hpp"

#include <algorithm>

#include "generator/expr/node.hpp"
#include "generator/family.hpp"
#include "support/environment.hpp"
#include "support/fail.hpp"
#include "support/quote.hpp"

namespace flashjit::detail {
namespace {

using enum KernelKind;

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

/// In decoding: a typical request's queries times the heads in a group.
std::int64_t packed_rows(const Variant& variant, const Shape& shape) {
  return per_sequence(shape.seq_q * (shape.heads / shape.kv_heads), variant, shape);
}

/// Whether an override for decoding is one that `family` lacks.
bool lacks_override(const Family& family, const PlanOptions& options) {
  return std::ranges::any_of(options.config, [&](const auto& entry) {
    return entry.first.starts_with(name_of(decode)) &&
           std::ranges::count(family.settings(), entry.first, &Setting::name) == 0;
  });
}

const Family& family_of(KernelKind kind, const Variant& variant, const Shape& shape,
                        const PlanOptions& options, const Architecture& architecture) {
  if (forces_portable(options) || !architecture.is_hopper() || variant.dtype() == fp32) {
    return portable_family();
  }
  // Few rows do not repay widening an fp8 cache in shared memory, nor 64-row products on wide
  // heads.
  const bool is_costly = size_of(variant.key_dtype()) == 1 || variant.values_in_keys();
  if (kind != decode || !is_costly || options.batch_invariant) return hopper_family();
  // Overrides that suit one shape must not be refused at another.
  if (lacks_override(portable_family(), options)) return hopper_family();
  if (lacks_override(hopper_family(), options)) return portable_family();
  return packed_rows(variant, shape) <= kFewRows ? portable_family() : hopper_family();
}

bool has_tanh(const Expr& expr) {
  return std::ranges::any_of(topological_order({&expr, 1}),
                             [](const Expr& part) { return part.node().op == Op::tanh; });
}

Workload workload_of(const Analysis& analysis, const Shape& shape) {
  const Variant& variant = analysis.variant;
  return {.queries = per_sequence(shape.seq_q, variant, shape),
          .keys = per_sequence(shape.seq_k, variant, shape),
          .packed_rows = packed_rows(variant, shape),
          .grouped = shape.heads != shape.kv_heads,
          .packed = variant.layout() == Layout::thd,
          .masked = analysis.has_mask(),
          .banded = !analysis.has_residual(),
          .sparse = analysis.has_residual() ||
                    !same(analysis.tiles.band.diagonal_min, Band{}.diagonal_min),
          .busy = analysis.has_score_function() || variant.dropout() > 0,
          .capped = has_tanh(variant.score())};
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

void check_override_names(const std::map<std::string, int>& overrides,
                          const std::vector<Setting>& settings) {
  for (const auto& entry : overrides) {
    if (std::ranges::count(settings, entry.first, &Setting::name) != 0) continue;
    std::string known;
    for (const Setting& setting : settings) known += (known.empty() ? "" : ", ") + setting.name();
    fail("config: there is no setting {}; expected one of {}", in_quotes(entry.first), known);
  }
}

void apply_overrides(KernelConfig& config, const std::map<std::string, int>& overrides) {
  for (const Setting& setting : config.family->settings()) {
    if (setting.kind != config.kind) continue;
    const auto found = overrides.find(setting.name());
    if (found == overrides.end()) continue;
    const int value = found->second;
    if (value < setting.min || value > setting.max || (value - setting.min) % setting.step != 0) {
      fail("config: {} is {}; expected {} to {} in steps of {}", found->first, value, setting.min,
           setting.max, setting.step);
    }
    config.*setting.member = value;
  }
}

}  // namespace

std::string_view name_of(KernelKind kind) {
  switch (kind) {
    case forward: return "forward";
    case backward: return "backward";
    case backward_dq: return "backward_dq";
    case decode: return "decode";
  }
  fail<InternalError>("unknown kind of kernel");
}

std::string Setting::name() const { return fmt::format("{}.{}", name_of(kind), short_name); }

std::map<std::string, int> KernelConfig::settings() const {
  std::map<std::string, int> values;
  for (const Setting& setting : family->settings()) {
    if (setting.kind == kind) values[setting.name()] = this->*setting.member;
  }
  return values;
}

std::vector<Setting> settings_of(const Variant& variant, const Shape& shape,
                                 const PlanOptions& options, const Architecture& architecture) {
  std::vector<Setting> settings;
  for (const KernelKind kind : {forward, backward, backward_dq, decode}) {
    std::ranges::copy_if(family_of(kind, variant, shape, options, architecture).settings(),
                         std::back_inserter(settings),
                         [&](const Setting& setting) { return setting.kind == kind; });
  }
  return settings;
}

std::vector<KernelConfig> configure(const Analysis& analysis, const Shape& shape,
                                    const PlanOptions& options, const Architecture& architecture) {
  const Variant& variant = analysis.variant;
  check_override_names(options.config, settings_of(variant, shape, options, architecture));
  const Workload work = workload_of(analysis, shape);
  const auto outline = [&](KernelKind kind) {
    return KernelConfig{
        .family = &family_of(kind, variant, shape, options, architecture),
        .architecture = architecture,
        .kind = kind,
        .types = types_of(variant, kind),
        .head_dim = variant.head_dim(),
        .value_dim = variant.value_head_dim(),
        .values_in_keys = variant.values_in_keys(),
        .heads_share_steps = variant.dropout() == 0 && !depends_on(variant.mask(), Variable::head),
        .tf32 = options.allow_tf32};
  };

  std::vector<KernelConfig> configs;
  if (options.forward) configs.push_back(outline(forward));
  if (options.backward) {
    KernelConfig keys = outline(backward);
    keys.fused = keys.family->fuses(keys, work, options);
    keys.deterministic = options.deterministic && (keys.fused || !analysis.gradient_inputs.empty());
    configs.push_back(keys);
    if (!keys.fused) configs.push_back(outline(backward_dq));
  }
  if (options.decode) configs.push_back(outline(decode));
  for (KernelConfig& config : configs) {
    config = config.family->choose(config, work, options);
    apply_overrides(config, options.config);
    config.resources = config.family->resources(config);
  }
  return configs;
}

std::vector<Shape> representative_shapes() {
  return {{1, 1, 1, 1, kShortKeys},    {1, 1, 1, kLongKeys, kLongKeys},
          {1, 1, 1, 1, 2 * kLongKeys}, {1, 1, 1, kFewRows + 1, kShortKeys},
          {1, 1, 1, 1, kFewKeys},      {1, 1, 1, kLongKeys, kFewKeys},
          {1, 1, 1, kLongKeys, 1}};
}

}  // namespace flashjit::detail
