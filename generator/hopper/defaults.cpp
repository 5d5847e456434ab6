// Hopper's default configuration: rules about shapes.
#include <algorithm>
#include <numeric>

#include "generator/hopper/rules.hpp"

namespace flashjit::detail::hopper {
namespace {

/// Shrinks the walked tile until all fits, with registers to spare for the work on the scores.
void fit_tile_keys(Config& config, const Workload& work) {
  const bool crowded = work.busy || (config.types.has_fp8() && config.value_dim > 128);
  const int spare = crowded ? 48 : 32;
  while (shared_bytes(config) > kMaxSharedBytes ||
         !config.suits_lists(config.tile_queries, config.tile_keys) ||
         matrix_registers(config) + spare > consumer_registers(config)) {
    config.tile_keys = config.tile_keys - 16;
  }
}

/// Takes the larger setting if there is room for it.
void try_setting(Config& config, Setting Config::* setting, int value) {
  Config larger = config;
  larger.*setting = value;
  if (fits(larger)) config = larger;
}

/// For the widest heads. The products of so few keys would be bound by reading Q from shared
/// memory.
void prefer_single_buffers(Config& config) {
  Config single = config;
  single.tile_keys = kGroupRows;
  single.stages = 1;
  single.value_stages = 1;
  if (!fits(single)) return;
  config = single;
  try_setting(config, &Config::stages, 2);
  try_setting(config, &Config::value_stages, 2);
}

/// A tile with fewer positions, of several heads, meets fewer keys that a window hides, and has
/// fewer rows beyond the end of a packed sequence.
void stack_heads(Config& config, const Workload& work, bool has_room) {
  if (!work.windowed && !(work.packed && config.masked)) return;
  config.tile_heads = static_cast<int>(std::gcd(work.group, 8));
  const int heads = stacked_heads(config, work);
  config.tile_heads = heads;
  // A window of 128, or a multiple, then takes a step less.
  if (work.windowed && has_room && heads >= 4 && config.tile_keys == 128) {
    config.tile_keys = 128 + config.tile_queries / heads;
  }
}

Config choose_forward(Config config, const Workload& work) {
  config.guess_peaks = work.unsteady || work.capped ? 0 : 1;
  const int widest = std::max(config.head_dim, config.value_dim);
  if (widest > 256) config.tile_queries = kGroupRows;
  // Two tiles that serve as K and V are in use at once, so only a third is ever loading.
  if (config.values_in_keys && column_groups(config) == 1) config.stages = 3;
  const bool has_room = widest <= 128 && !work.busy;
  const bool widens = config.types.value != config.types.weight;
  const bool is_short = config.masked && work.keys <= kShortKeys;
  const bool is_long =
      !work.sparse && (config.masked ? work.keys >= kLongKeys : work.keys > kShortKeys);
  // A second tile would be nearly empty.
  const bool is_one_tile = !config.masked && work.keys > config.tile_keys && work.keys <= kFewKeys;
  const bool has_quick_products = widest <= 64 || (config.types.has_fp8() && !widens);
  const bool is_narrow = widest <= 64 && !config.types.has_fp8();
  // A taller tile meets more keys that a mask hides, and two would be a third empty.
  const bool repays_tall_tile = is_narrow && work.banded && !work.packed && work.keys > 512;
  const bool wants_short_tile =
      (is_short && !repays_tall_tile) || work.windowed || (!work.packed && work.queries <= 256);
  if (has_room && is_one_tile) {
    config.tile_keys = kFewKeys;
  } else if (has_room && has_quick_products && !wants_short_tile && !config.has_lists()) {
    // The softmax is the limit, and a third consumer hides it.
    config.tile_queries = 192;
    config.producer_registers = 32;
  } else if (has_room && widens && !is_short && !config.has_lists()) {
    config.tile_keys = 176;
  } else if (has_room && is_long) {
    // The largest tile takes registers that a packed call's scheduler cannot spare.
    config.tile_keys = work.packed ? 176 : 192;
    if (!work.packed) config.producer_registers = 24;
    config.early_weights = work.packed ? 0 : 1;
  } else if (widest > 192 && is_short) {
    config.tile_keys = kGroupRows;  // the diagonal then cuts fewer tiles
  }
  stack_heads(config, work, has_room);
  // Items of one step have nothing to guess.
  if (work.packed && work.keys <= kFewKeys && config.tile_heads == 1) config.guess_peaks = 0;
  const bool has_usual_tile = config.tile_queries == 128 && config.tile_keys == 128;
  // Narrower heads have finished P V before the scores are ready.
  if (has_usual_tile && has_room && widest > 64 && !config.types.has_fp8())
    config.early_weights = config.guess_peaks.value;
  fit_tile_keys(config, work);
  if (config.tile_keys < kGroupRows) prefer_single_buffers(config);
  // It must repay two more ends of items for each block.
  config.relay = !config.masked && is_long && !work.busy && config.tile_queries >= 128 ? 1 : 0;
  // Short items gain from a staged output, but not enough to pay for smaller tiles.
  if (has_room && !widens && (is_one_tile || is_narrow || has_usual_tile)) {
    try_setting(config, &Config::staged_output, 1);
  }
  // With a softmax or a widening this slow, a single buffer of queries is refilled in time.
  const bool has_slack = is_narrow ? config.tile_queries == 192 : widens && config.tile_keys == 176;
  if (!has_slack) try_setting(config, &Config::item_stages, 2);
  // Scores this slow release each tile of V late in the step. With a mere bias it is a loss.
  if (work.capped) try_setting(config, &Config::value_stages, 3);
  // A lone consumer's steps are so short that more must be on their way.
  for (int stages = 3; stages <= 4 && config.tile_queries == kGroupRows; ++stages) {
    try_setting(config, &Config::stages, stages);
    try_setting(config, &Config::value_stages, stages);
  }
  return config;
}

Config choose_decode(Config config, const Workload& work) {
  config.guess_peaks = work.busy ? 0 : 1;
  // A second consumer halves the passes over the cache, if there are rows for it.
  const bool many_rows =
      (config.prefill || work.packed_rows > kGroupRows) && !config.gathers_keys();
  if (config.gathers_keys()) {
    config.tile_keys = kGroupRows;
    config.producer_registers = 56;  // for the keys' addresses
  }
  const int widest = std::max(config.head_dim, config.value_dim);
  const bool has_room = widest <= (config.types.has_fp8() ? 192 : 256);
  config.tile_queries = many_rows && has_room ? 2 * kGroupRows : kGroupRows;
  // Two tiles that serve as K and V are in use at once, so only a third is ever loading.
  config.stages = config.values_in_keys && column_groups(config) == 1 ? 3 : 2;
  while (shared_bytes(config) > kMaxSharedBytes ||
         matrix_registers(config) + 40 > consumer_registers(config)) {
    config.tile_keys = config.tile_keys / 2;
  }
  // More than this in flight makes memory slower.
  constexpr int kEnoughBytes = 128 << 10;
  const int step_bytes = config.tile_keys * (config.head_dim + config.value_dim) *
                         static_cast<int>(size_of(config.types.key));
  for (int stages = 3; stages <= 4 && (stages - 1) * step_bytes < kEnoughBytes; ++stages) {
    try_setting(config, &Config::stages, stages);
    try_setting(config, &Config::value_stages, stages);
  }
  return config;
}

Config choose_backward(Config config, const Workload& work) {
  config.tile_keys = is_wide(config) ? 64 : 128;
  const bool has_room = !is_wide(config) && config.head_dim <= 64 && config.suits_lists(128, 128);
  config.tile_queries = has_room && !work.gathers && !config.gathers_queries ? 128 : 64;
  config.clear_dq_ahead = config.fused && !config.gathers_queries ? 1 : 0;
  // Beside the widest heads there is no room to stage a tile.
  if (!fits(config)) config.tile_element_bytes = 0;
  // Narrow heads find dS again about as quickly as memory moves it, but for the ends of items.
  config.store_ds = is_wide(config) || (config.head_dim > 64 && work.keys <= kShortKeys) ? 1 : 0;
  config.relay =
      !config.masked && !work.busy && std::min(work.queries, work.keys) > kShortKeys ? 1 : 0;
  try_setting(config, &Config::item_stages, 2);
  try_setting(config, &Config::stages, 3);
  try_setting(config, &Config::value_stages, 3);
  return config;
}

Config choose_backward_ds(Config config) {
  config.tile_keys = kGroupRows;
  config.tile_element_bytes = 0;
  for (int stages = 3; stages <= 6; ++stages) try_setting(config, &Config::stages, stages);
  return config;
}

Config choose_backward_dq(Config config, const Workload& work) {
  // The second of two whole tiles would be nearly empty.
  if (work.keys > config.tile_keys && work.keys <= kFewKeys) config.tile_keys = 96;
  fit_tile_keys(config, work);
  if (config.masked && !work.busy && config.tile_keys < kGroupRows) {
    // Tiles that line up with the diagonal are worth a buffer.
    Config aligned = config;
    aligned.tile_keys = kGroupRows;
    aligned.value_stages = 1;
    if (fits(aligned)) return aligned;
  }
  try_setting(config, &Config::stages, 3);
  try_setting(config, &Config::item_stages, 2);
  return config;
}

}  // namespace

Suitability suitability(const KernelSpec& spec, const Workload& work) {
  using enum Suitability;
  if (spec.architecture.capability != 90 || spec.types.query == fp32) return never;
  if (spec.gathers_rows()) {
    const bool is_usual = !spec.types.has_fp8() && !spec.values_in_keys;
    const bool has_room = std::max(spec.head_dim, spec.value_dim) <= 128;
    // A smaller block would not repay its partial result.
    return is_usual && has_room && spec.block_size.kv == 128 ? always : never;
  }
  if (halves_columns(spec) && !can_halve_columns(spec)) return never;
  // Neither gathered tiles nor the widest that have a V of their own are widened in shared memory.
  const bool is_widest = std::max(spec.head_dim, spec.value_dim) > 256 && !spec.values_in_keys;
  if (spec.types.has_fp8() && (spec.gathers_keys() || is_widest)) return never;
  // Few rows do not repay widening an fp8 cache in shared memory, nor gathering for 64 of them.
  const bool widens = spec.kind == KernelKind::decode && spec.types.has_fp8() && !spec.prefill;
  if (!widens && !spec.gathers_keys()) return always;
  return work.packed_rows <= kFewRows ? at_other_shapes : at_this_shape;
}

bool fuses(const KernelSpec& spec, const Workload& work, const PlanOptions& options) {
  // With 64 keys a tile, adding dQ would take longer than computing the scores a second time.
  if (is_wide(spec) || halves_columns(spec)) return false;
  if (options.backward_form == BackwardForm::fused || spec.gathers_queries) return true;
  if (spec.tile_element_bytes != 0) return false;  // only the split form has room to stage it
  // With few keys for each query, so do clearing and converting the sums.
  if (work.keys <= kFewKeys && work.queries > 2 * work.keys) return false;
  // Short sequences of wide heads are bound by memory, of which the sums take half.
  if (spec.head_dim > 64 && work.keys <= (spec.masked ? 512 : 256)) return false;
  if (!options.deterministic) return true;
  // An item waits for its turn at each tile of dQ. That costs little only if it is long, and walks
  // those tiles once.
  return work.keys > kShortKeys && (work.group == 1 || spec.heads_share_steps);
}

Config default_config(const KernelSpec& spec, const Workload& work) {
  if (halves_columns(spec)) return with_halved_columns(spec);
  Config config{spec, {}};
  if (spec.gathers_rows()) {
    config.item_stages = 2;
    return config;
  }
  // K's widened tiles are V's too.
  if (spec.values_in_keys) config.types.weight = spec.types.score;
  if (std::max(spec.head_dim, spec.value_dim) > 256) config.tile_element_bytes = 0;  // no room
  if (!spec.suits_lists(config.tile_queries, kGroupRows)) config.tile_queries = kGroupRows;
  if (spec.packs_heads() && spec.attends()) return choose_decode(config, work);
  if (spec.kind == KernelKind::forward) return choose_forward(config, work);
  if (spec.kind == KernelKind::backward_ds) return choose_backward_ds(config);
  return spec.keys_outer() ? choose_backward(config, work) : choose_backward_dq(config, work);
}

}  // namespace flashjit::detail::hopper
