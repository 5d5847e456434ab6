// The default configuration: rules about shapes, and about what fits on Hopper.
#include "generator/config.hpp"

#include <algorithm>

#include "generator/config_rules.hpp"
#include "generator/expr/node.hpp"
#include "support/fail.hpp"

namespace flashjit::detail {
namespace {

constexpr std::int64_t kShortKeys = 2048;  // up to here an item's ends weigh as much as its middle
constexpr std::int64_t kLongKeys = 8192;   // from here on they hardly count

/// All that the choice depends on, besides head sizes and types.
struct Workload {
  std::int64_t keys;  ///< in a typical sequence
  /// In decoding: a typical request's queries times the heads in a group.
  std::int64_t packed_rows;
  bool masked;
  bool sparse;  ///< a query may see few keys however long the sequence is
  bool busy;    ///< each score costs more than its exponential, in time and in registers
};

KernelTypes types_of(const Variant& variant, KernelKind kind) {
  KernelTypes types{variant.dtype(),        variant.key_dtype(), variant.value_dtype(),
                    variant.output_dtype(), variant.dtype(),     variant.value_dtype()};
  // fp8 weights would lose the small probabilities, and the fp8 tensor cores' short accumulators
  // the long sums. fp16 is what fp8 widens to in one instruction.
  if (size_of(types.value) == 1) types.weight = fp16;
  if (kind == KernelKind::decode && size_of(types.query) == 1) types.score = fp16;
  return types;
}

/// Shrinks the walked tile until all fits, with registers to spare for the work on the scores.
void fit_tile_keys(KernelConfig& config, const Workload& work) {
  const bool crowded = work.busy || (config.types.has_fp8() && config.value_dim > 128);
  const int spare = crowded ? 48 : 32;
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
  const bool is_short = work.masked && work.keys <= kShortKeys;
  const bool is_long = !work.sparse && work.keys > (work.masked ? kLongKeys : kShortKeys);
  if (widest <= (config.types.has_fp8() ? 128 : 64) && !work.busy && !is_short) {
    // The products are so quick that the softmax is the limit, and a third consumer hides it.
    config.tile_queries = 192;
    config.producer_registers = 32;
  } else if (widest <= 128 && !work.busy && is_long) {
    config.tile_keys = 176;
  } else if (widest <= 128 && !work.busy) {
    config.queries_in_registers = 1;
  }
  fit_tile_keys(config, work);
  if (config.queries_in_registers == 0) try_setting(config, &KernelConfig::item_stages, 2);
  return config;
}

KernelConfig choose_decode(KernelConfig config, const Workload& work, bool batch_invariant) {
  config.kind = KernelKind::decode;
  config.guess_peaks = work.busy ? 0 : 1;
  // A second consumer halves the passes over the cache, if there are rows for it.
  const bool many_rows = work.packed_rows > kGroupRows && !batch_invariant;
  const int widest = std::max(config.head_dim, config.value_dim);
  const bool has_room = widest <= (config.types.has_fp8() ? 192 : 256);
  config.tile_queries = many_rows && has_room ? 2 * kGroupRows : kGroupRows;
  // Two tiles that serve as K and V are in use at once, so only a third is ever loading.
  config.stages = config.values_in_keys ? 3 : 2;
  while (config.shared_bytes() > kMaxSharedBytes ||
         matrix_registers(config) + 40 > config.consumer_registers()) {
    config.tile_keys /= 2;
  }
  if (!work.busy) try_setting(config, &KernelConfig::early_weights, 1);
  // Memory is the limit, so all that is left goes to loads in flight.
  for (int stages = 3; stages <= 4; ++stages) {
    try_setting(config, &KernelConfig::stages, stages);
    try_setting(config, &KernelConfig::value_stages, stages);
  }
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

bool choose_fused(const Analysis& analysis, KernelConfig config, const Workload& work,
                  const PlanOptions& options) {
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
  if (config.wide()) return false;
  // Short items spend much of their time waiting for their turn.
  return possible && !(options.deterministic && work.keys <= kShortKeys);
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

  const std::int64_t sequences = variant.layout() == Layout::thd ? shape.batch : 1;
  const Workload work{.keys = shape.seq_k / sequences,
                      .packed_rows = shape.seq_q * (shape.heads / shape.kv_heads) / sequences,
                      .masked = analysis.has_mask(),
                      .sparse = analysis.has_residual() ||
                                !same(analysis.tiles.band.diagonal_min, Band{}.diagonal_min),
                      .busy = analysis.has_score_function() || variant.dropout() > 0};
  KernelConfig base{.types = types_of(variant, KernelKind::forward),
                    .head_dim = variant.head_dim(),
                    .value_dim = variant.value_head_dim(),
                    .values_in_keys = variant.values_in_keys()};

  std::vector<KernelConfig> configs;
  if (options.forward) configs.push_back(choose_forward(base, work));
  if (options.backward) {
    const bool fused = choose_fused(analysis, base, work, options);
    configs.push_back(choose_backward(base, fused));
    configs.back().deterministic =
        options.deterministic && (fused || !analysis.gradient_inputs.empty());
    if (!fused) configs.push_back(choose_backward_dq(base, work));
  }
  if (options.decode) {
    base.types = types_of(variant, KernelKind::decode);
    configs.push_back(choose_decode(base, work, options.batch_invariant));
  }
  for (KernelConfig& config : configs) apply_overrides(config, options.config);
  return configs;
}

std::vector<Shape> representative_shapes(const Variant&) {
  return {{1, 1, 1, 1, kShortKeys}, {1, 1, 1, kLongKeys, kLongKeys}, {1, 1, 1, 1, 2 * kLongKeys}};
}

}  // namespace flashjit::detail
