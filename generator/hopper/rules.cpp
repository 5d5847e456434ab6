#include "generator/hopper/rules.hpp"

#include <algorithm>
#include <bit>

#include "templates/common/parameters.cuh"

namespace flashjit::detail::hopper {
namespace {

constexpr int kRegistersPerLane = 512;  // in each quarter of a multiprocessor
constexpr int kQueueSlotBytes = 192;    // a step, and its share of the barriers
constexpr int kWideRingBytes = 64;      // the barriers that K and V each have for widening
constexpr int kListBytes = 64;          // where the scheduler keeps an item's list
constexpr int kDivisionBytes = 128;     // and how decoding's batch is divided
constexpr int kOutputNoteBytes = 544;   // what goes with a staged tile of the output
constexpr int kMaxRegisters = 240;
constexpr int kWideStages = 2;

int tile_bytes(int rows, int width, DType type = bf16) {
  return rows * round_up(width * static_cast<int>(size_of(type)), 2 * kAtomColumns);
}

/// Of the buffers for a walked tensor, and those that it is widened into.
int feed_bytes(int rows, int width, int stages, DType stored, DType used) {
  return stages * tile_bytes(rows, width, stored) +
         (stored == used ? 0 : kWideStages * tile_bytes(rows, width, used));
}

int accumulators(int width) { return round_up(width, 16) / 2; }

/// What the consumers of a kernel that holds keys pass on, and the queries' statistics.
int exchange_bytes(const Config& c) {
  constexpr int kFloatBlock = kGroupRows * kAtomColumns * 4;
  const int ds = tile_bytes(c.tile_keys, c.tile_queries);
  const int statistics = c.stages * c.tile_queries * 2 * 4;
  if (is_wide(c)) return statistics + 2 * kFloatBlock;
  return statistics + (c.fused ? 2 * ds + consumers(c) * kFloatBlock : 0);
}

/// What the first consumer of the wide forward loop hands to the second: P, and five numbers a row.
/// With gathered keys, four of those follow P in its place.
int weights_bytes(const Config& c) {
  if (column_groups(c) == 1) return 0;
  return kGroupRows * (2 * c.tile_keys + 4) + (c.gathers_keys() ? 32 : kGroupRows * 4 * 4);
}

/// With halved columns, the tiles of the kernel's most demanding gradient.
int halved_tile_bytes(const Config& c) {
  constexpr int kExchangeBytes = 16 << 10;
  const int walked = c.keys_outer() ? c.tile_queries : c.tile_keys;
  const int held_head = tile_bytes(kGroupRows, c.head_dim);
  const int held_value = tile_bytes(kGroupRows, c.value_dim);
  const int head = tile_bytes(walked, c.head_dim);
  const int value = tile_bytes(walked, c.value_dim);
  if (c.gathers_keys()) {
    return held_head + held_value + head + (c.values_in_keys ? 0 : value) + kExchangeBytes;
  }
  // Whoever holds and walks both tensors has room for only one buffer of the second.
  const int holding_both =
      held_value + (c.values_in_keys ? kExchangeBytes : std::max(value, kExchangeBytes));
  const int holding_one = 2 * value + kExchangeBytes;
  const int statistics = 2 * kGroupRows * 4;
  if (!c.keys_outer()) return held_head + 2 * head + holding_both + statistics;
  return held_head + 2 * head + std::max(holding_one, c.values_in_keys ? 0 : holding_both) +
         statistics;
}

int schedule_bytes(const Config& c) {
  return queue_depth(c) * kQueueSlotBytes + (c.has_lists() ? kListBytes : 0) +
         (c.kind == KernelKind::decode ? kDivisionBytes : 0) +
         (c.gathers_keys() ? (c.stages + 1) * c.tile_keys * 4 : 0);
}

bool has_only_settings(const Config& c) {
  const Config only = with_halved_columns(c);
  return c.tile_queries == only.tile_queries && c.tile_keys == only.tile_keys &&
         c.stages == only.stages && c.value_stages == only.value_stages &&
         c.item_stages == only.item_stages && c.clear_dq_ahead == 0 && c.relay == 0;
}

}  // namespace

bool halves_columns(const KernelSpec& c) {
  return !c.attends() && (c.gathers_keys() || std::max(c.head_dim, c.value_dim) > 256);
}

Config with_halved_columns(const KernelSpec& spec) {
  Config config{spec, {}};
  config.tile_element_bytes = 0;
  config.tile_queries = spec.keys_outer() ? kGroupRows / 2 : kGroupRows;
  config.tile_keys = spec.kind == KernelKind::backward ? kGroupRows : kGroupRows / 2;
  return config;
}

bool can_halve_columns(const KernelSpec& spec) {
  constexpr int kPair = 2 * kAtomColumns;
  const auto suits = [](int width) { return width % kAtomColumns == 0 && width >= kPair; };
  // V must be what the consumers have to themselves of K.
  return suits(spec.head_dim) && suits(spec.value_dim) &&
         (!spec.values_in_keys || spec.value_dim == spec.head_dim / kPair * kPair) &&
         fits(with_halved_columns(spec));
}

bool is_wide(const KernelSpec& c) {
  const int padded = round_up(c.head_dim, kAtomColumns);
  return c.keys_outer() &&
         (padded > 128 || c.value_dim > padded || !c.suits_lists(kGroupRows, 2 * kGroupRows));
}

int column_groups(const Config& c) { return c.value_dim > 256 ? 2 : 1; }

int front_columns(const Config& c) {
  return c.attends() && c.values_in_keys && column_groups(c) > 1 ? c.value_dim / 2 : 0;
}

int stacked_heads(const Config& c, const Workload& work) {
  // They share their steps. A warp has rows of one head, and a consumer whole heads or part of one.
  const bool may_stack = c.kind == KernelKind::forward && work.banded && c.heads_share_steps &&
                         c.tile_element_bytes == 0 && c.tile_queries != 3 * kGroupRows;
  const unsigned most = std::min<int>(c.tile_heads, c.tile_queries / kGroupRows * kGroupWarps);
  return may_stack ? static_cast<int>(std::bit_floor(most)) : 1;
}

int summed_columns(const Config& c) {
  const int head = round_up(c.head_dim, 16);
  const int value = round_up(c.value_dim, 16);
  if (!c.keys_outer()) return c.attends() ? value / column_groups(c) : head;
  return is_wide(c) ? std::max(head, value) : head + value;
}

int consumers(const Config& c) {
  return c.keys_outer() || halves_columns(c) ? 2 : c.tile_queries / kGroupRows * column_groups(c);
}

int assistant_warps(const Config& c) {
  if (c.attends() && column_groups(c) > 1) return 0;  // the second consumer widens
  if (c.types.key != c.types.score) return 4;
  return c.types.value != c.types.weight || c.fused ? 2 : c.staged_output;
}

int warpgroups(const Config& c) { return 1 + consumers(c) + assistant_warps(c) / 4; }

int steps_in_flight(const Config& c) {
  return c.stages + (c.types.key != c.types.score ? kWideStages : 0);
}

int held_key_stages(const Config& c) { return c.fused ? 2 : c.item_stages; }

// Two warps that gather in turn need the scheduler to be further ahead.
int queue_depth(const Config& c) {
  return steps_in_flight(c) > (c.gathers_keys() ? 2 : 4) ? 16 : 8;
}

int consumer_registers(const Config& c) {
  const int groups = warpgroups(c);
  const int pool = kRegistersPerLane / groups / 8 * 8 * groups;
  const int others = c.producer_registers + assistant_warps(c) / 4 * kAssistantRegisters;
  return std::min((pool - others) / consumers(c) / 8 * 8, kMaxRegisters);
}

int staging_bytes(const Config& c) {
  // The fused form has no room.
  if (c.tile_element_bytes == 0 || c.fused) return 0;
  const fj::StagedShape warp(c.keys_outer(), c.keys_outer() ? c.tile_queries : c.tile_keys,
                             c.tile_element_bytes);
  return consumers(c) * kGroupWarps * warp.bytes();
}

int shared_bytes(const Config& c) {
  if (halves_columns(c)) return halved_tile_bytes(c) + schedule_bytes(c);
  if (c.kind == KernelKind::backward_ds) {
    const int step = tile_bytes(c.tile_keys, c.tile_queries) + tile_bytes(c.tile_keys, c.head_dim);
    return c.stages * step + schedule_bytes(c);
  }
  const int held = c.keys_outer() ? c.tile_keys : c.tile_queries;
  const int walked = c.keys_outer() ? c.tile_queries : c.tile_keys;
  const int item = tile_bytes(held, c.head_dim, c.types.score) +
                   (c.attends() ? 0 : tile_bytes(held, c.value_dim));
  const int front = front_columns(c);
  const int keys = feed_bytes(walked, c.head_dim - front, c.stages, c.types.key, c.types.score) +
                   feed_bytes(walked, front, c.stages, c.types.key, c.types.score);
  const int values = feed_bytes(walked, c.value_dim, c.value_stages, c.types.value, c.types.weight);
  const int staging =
      c.staged_output * (tile_bytes(held, c.value_dim) + consumers(c) * kOutputNoteBytes);
  const int more_keys = (held_key_stages(c) - c.item_stages) * tile_bytes(held, c.head_dim);
  const bool shares_tiles = c.values_in_keys && c.attends();
  return c.item_stages * item + more_keys + keys + (shares_tiles ? 0 : values) + staging +
         (c.keys_outer() ? exchange_bytes(c) : 0) +
         (c.attends() ? kWideRingBytes + weights_bytes(c) : 0) + schedule_bytes(c) +
         staging_bytes(c);
}

int matrix_registers(const Config& c) {
  if (halves_columns(c)) {
    const int widest = accumulators(std::max(c.head_dim, c.value_dim));
    return round_up(widest, kAtomColumns) / 2 + kGroupRows / 2;
  }
  const int walked = c.keys_outer() ? c.tile_queries : c.tile_keys;
  return summed_columns(c) / 2 + (c.attends() ? walked * 3 / 4 : walked);
}

bool passes_ds(const Config& c, const Workload& work) {
  if (c.kind == KernelKind::backward_ds) return true;
  // Only a band says which cells are stored, and only the kernel with scores has their gradients.
  return c.store_ds != 0 && !c.fused && !halves_columns(c) && c.tile_queries == kGroupRows &&
         work.banded && !work.packed && !work.trains;
}

bool fits(const Config& config) {
  // The boxes that copy a cache's pages must divide a tile.
  if (config.kind == KernelKind::decode &&
      !std::has_single_bit(static_cast<unsigned>(config.tile_keys)))
    return false;
  // The assembler checks each instruction against the registers that a thread has at launch.
  const int widest = accumulators(config.value_dim / column_groups(config));
  if (widest + 32 > kRegistersPerLane / warpgroups(config)) return false;
  if (halves_columns(config) && !has_only_settings(config)) return false;
  if (config.attends() && (column_groups(config) > 1 || config.gathers_keys()) &&
      (config.tile_queries > kGroupRows || config.relay != 0 || config.staged_output != 0)) {
    return false;
  }
  // Only the wide loop is done with each tile before it needs the next.
  if (config.attends() && std::min<int>(config.stages, config.value_stages) == 1 &&
      (column_groups(config) == 1 || config.values_in_keys || config.types.has_fp8())) {
    return false;
  }
  if (config.gathers_queries && config.keys_outer() &&
      (config.tile_queries != kGroupRows || config.clear_dq_ahead != 0))
    return false;
  if (config.gathers_keys() && config.tile_keys != 32 && config.tile_keys != 64) return false;
  return shared_bytes(config) <= kMaxSharedBytes &&
         matrix_registers(config) + kAddressRegisters <= consumer_registers(config);
}

}  // namespace flashjit::detail::hopper
