// The default configuration: rules about shapes, each from a measurement on Hopper.
#include "generator/config.hpp"

#include <algorithm>

#include "generator/config_rules.hpp"
#include "support/fail.hpp"

namespace flashjit::detail {
namespace {

/// What the choice depends on, besides the head sizes.
struct Workload {
  std::int64_t keys;  ///< in a typical sequence
  bool masked;
  bool busy;  ///< each score costs more than its exponential, in time and in registers
};

/// Shrinks the walked tile until all fits, with registers to spare for the work on the scores.
void fit_tile_keys(KernelConfig& config, const Workload& work) {
  const int spare = work.busy ? 48 : 32;
  while (config.shared_bytes() > kMaxSharedBytes ||
         matrix_registers(config) + spare > config.consumer_registers()) {
    config.tile_keys -= 16;
  }
}

/// Takes the larger setting if there is room for it.
void try_setting(KernelConfig& config, int KernelConfig::* setting, int value) {
  KernelConfig larger = config;
  larger.*setting = value;
  if (fits(larger)) config = larger;
}

KernelConfig choose_forward(KernelConfig config, const Workload& work) {
  config.kind = KernelKind::forward;
  // A score function such as ALiBi can grow from tile to tile.
  config.guess_peaks = work.busy ? 0 : 1;
  const int widest = std::max(config.head_dim, config.value_dim);
  if (widest <= 64 && !work.busy && !(work.masked && work.keys <= 2048)) {
    // Exponentials are the limit at this size, and a third consumer keeps their unit fed.
    config.tile_queries = 192;
    config.producer_registers = 32;
  } else if (widest <= 128 && !work.busy) {
    config.queries_in_registers = 1;
  }
  fit_tile_keys(config, work);
  if (config.queries_in_registers == 0) try_setting(config, &KernelConfig::item_stages, 2);
  return config;
}

KernelConfig choose_backward(KernelConfig config, bool fused) {
  config.kind = KernelKind::backward;
  config.fused = fused;
  config.tile_keys = config.wide() ? 64 : 128;
  config.tile_queries = !config.wide() && config.head_dim <= 64 ? 128 : 64;
  try_setting(config, &KernelConfig::stages, 3);
  try_setting(config, &KernelConfig::value_stages, 3);
  try_setting(config, &KernelConfig::item_stages, 2);
  return config;
}

KernelConfig choose_backward_dq(KernelConfig config, const Workload& work) {
  config.kind = KernelKind::backward_dq;
  fit_tile_keys(config, work);
  try_setting(config, &KernelConfig::stages, 3);
  try_setting(config, &KernelConfig::item_stages, 2);
  return config;
}

bool choose_fused(const Analysis& analysis, KernelConfig config, const PlanOptions& options) {
  config.kind = KernelKind::backward;
  // Additions to dQ can be ordered only where the band alone says which key tile comes before.
  const bool possible = !options.deterministic || (!config.wide() && !analysis.has_residual());
  if (options.backward_form == BackwardForm::fused && !possible) {
    fail(
        "backward_form: 'fused' can be deterministic only with heads of at most 128 (V's no wider "
        "than Q's) and a mask that is a band, such as causal or a window; use 'automatic' or "
        "'split'");
  }
  if (options.backward_form != BackwardForm::automatic) {
    return options.backward_form == BackwardForm::fused;
  }
  // With 64 keys a tile, adding dQ takes longer than computing the scores a second time.
  return possible && !config.wide();
}

}  // namespace

std::vector<KernelConfig> configure(const Analysis& analysis, const Shape& shape,
                                    const PlanOptions& options, std::string_view arch) {
  const Variant& variant = analysis.variant;
  if (arch != "sm_90a") {
    fail("arch: there are no kernels for '{}'; expected sm_90a, which is Hopper (H100, H200)",
         arch);
  }
  if (variant.dtype() == fp32) {
    fail("dtype: the GPU kernels take fp16 or bf16; fp32 runs on the CPU only");
  }
  check_override_names(options.config);

  const std::int64_t keys = shape.seq_k != 0 ? shape.seq_k : shape.seq_q;
  const Workload work{.keys = variant.layout() == Layout::thd
                                  ? keys / std::max<std::int64_t>(shape.batch, 1)
                                  : keys,
                      .masked = analysis.has_mask(),
                      .busy = analysis.has_score_function() || variant.dropout() > 0};
  const KernelConfig base{.head_dim = variant.head_dim(), .value_dim = variant.value_head_dim()};

  std::vector<KernelConfig> configs;
  if (options.forward) configs.push_back(choose_forward(base, work));
  if (options.backward) {
    const bool fused = choose_fused(analysis, base, options);
    configs.push_back(choose_backward(base, fused));
    configs.back().deterministic =
        options.deterministic && (fused || !analysis.gradient_inputs.empty());
    if (!fused) configs.push_back(choose_backward_dq(base, work));
  }
  for (KernelConfig& config : configs) apply_overrides(config, options.config);
  return configs;
}

}  // namespace flashjit::detail
