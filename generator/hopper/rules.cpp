#include "generator/hopper/rules.hpp"

#include <algorithm>
#include <array>
#include <bit>

#include "support/fail.hpp"

namespace flashjit::detail::hopper {
namespace {

constexpr int kGroupThreads = 128;
constexpr int kRegistersPerLane = 512;  // in each quarter of a multiprocessor
constexpr int kQueueSlotBytes = 192;    // a step, and its share of the barriers
constexpr int kWideRingBytes = 64;      // the barriers that K and V each have for widening
constexpr int kMaxRegisters = 240;
constexpr int kWideStages = 2;
constexpr int kAddressRegisters = 26;  // the least that a consumer needs beside its matrices

using enum KernelKind;
constexpr std::array kSettings{
    Setting{forward, "tile_queries", &KernelConfig::tile_queries, 128, 192, 64},
    Setting{forward, "tile_keys", &KernelConfig::tile_keys, 32, 240, 16},
    Setting{forward, "stages", &KernelConfig::stages, 2, 4, 1},
    Setting{forward, "value_stages", &KernelConfig::value_stages, 2, 4, 1},
    Setting{forward, "item_stages", &KernelConfig::item_stages, 1, 2, 1},
    Setting{forward, "queries_in_registers", &KernelConfig::queries_in_registers, 0, 1, 1},
    Setting{forward, "guess_peaks", &KernelConfig::guess_peaks, 0, 1, 1},
    Setting{forward, "early_weights", &KernelConfig::early_weights, 0, 1, 1},
    Setting{forward, "staged_output", &KernelConfig::staged_output, 0, 1, 1},
    Setting{forward, "skip_blind_warps", &KernelConfig::skip_blind_warps, 0, 1, 1},
    Setting{forward, "relay", &KernelConfig::relay, 0, 1, 1},
    Setting{forward, "producer_registers", &KernelConfig::producer_registers, 24, 56, 8},
    Setting{forward, "section_megabytes", &KernelConfig::section_megabytes, 0, 48, 8},
    Setting{backward, "section_megabytes", &KernelConfig::section_megabytes, 0, 48, 8},
    Setting{backward_dq, "section_megabytes", &KernelConfig::section_megabytes, 0, 48, 8},
    Setting{backward, "stages", &KernelConfig::stages, 2, 4, 1},
    Setting{backward, "value_stages", &KernelConfig::value_stages, 2, 4, 1},
    Setting{backward, "item_stages", &KernelConfig::item_stages, 1, 2, 1},
    Setting{backward, "clear_dq_ahead", &KernelConfig::clear_dq_ahead, 0, 1, 1},
    Setting{backward, "producer_registers", &KernelConfig::producer_registers, 24, 56, 8},
    Setting{backward_dq, "tile_queries", &KernelConfig::tile_queries, 128, 192, 64},
    Setting{backward_dq, "tile_keys", &KernelConfig::tile_keys, 32, 240, 16},
    Setting{backward_dq, "stages", &KernelConfig::stages, 2, 4, 1},
    Setting{backward_dq, "value_stages", &KernelConfig::value_stages, 1, 4, 1},
    Setting{backward_dq, "item_stages", &KernelConfig::item_stages, 1, 2, 1},
    Setting{backward_dq, "producer_registers", &KernelConfig::producer_registers, 24, 56, 8},
    Setting{decode, "tile_queries", &KernelConfig::tile_queries, 64, 128, 64},
    Setting{decode, "tile_keys", &KernelConfig::tile_keys, 32, 128, 32},
    Setting{decode, "stages", &KernelConfig::stages, 2, 6, 1},
    Setting{decode, "value_stages", &KernelConfig::value_stages, 2, 6, 1},
};

int tile_bytes(int rows, int width, DType type = bf16) {
  return rows * round_up(width * static_cast<int>(size_of(type)), 2 * kSlabColumns);
}

/// Of the buffers for a walked tensor, and those that it is widened into.
int feed_bytes(int rows, int width, int stages, DType stored, DType used) {
  return stages * tile_bytes(rows, width, stored) +
         (stored == used ? 0 : kWideStages * tile_bytes(rows, width, used));
}

int warpgroups(const KernelConfig& c) { return 1 + consumers(c) + assistant_warps(c) / 4; }

int accumulators(int width) { return round_up(width, 16) / 2; }

/// What the consumers of a kernel that holds keys pass on, and the queries' statistics.
int exchange_bytes(const KernelConfig& c) {
  constexpr int kFloatBlock = kGroupRows * kSlabColumns * 4;
  const int ds = tile_bytes(c.tile_keys, c.tile_queries);
  const int statistics = c.stages * c.tile_queries * 2 * 4;
  if (is_wide(c)) return statistics + kFloatBlock + (c.fused ? ds : kFloatBlock);
  return statistics + (c.fused ? 2 * ds + consumers(c) * kFloatBlock : 0);
}

}  // namespace

bool is_wide(const KernelConfig& c) {
  const int padded = round_up(c.head_dim, kSlabColumns);
  return c.keys_outer() && (padded > 128 || c.value_dim > padded);
}

int column_groups(const KernelConfig& c) { return c.value_dim > 256 ? 2 : 1; }

int consumers(const KernelConfig& c) {
  return c.keys_outer() ? 2 : c.tile_queries / kGroupRows * column_groups(c);
}

int assistant_warps(const KernelConfig& c) {
  if (c.types.key != c.types.score) return 4;
  return c.types.value != c.types.weight || (c.fused && !is_wide(c)) ? 2 : 0;
}

int steps_in_flight(const KernelConfig& c) {
  return c.stages + (c.types.key != c.types.score ? kWideStages : 0);
}

int held_key_stages(const KernelConfig& c) { return c.fused && !is_wide(c) ? 2 : c.item_stages; }

int queue_depth(const KernelConfig& c) { return steps_in_flight(c) > 4 ? 16 : 8; }

int consumer_registers(const KernelConfig& c) {
  const int groups = warpgroups(c);
  const int pool = kRegistersPerLane / groups / 8 * 8 * groups;
  const int others = c.producer_registers + assistant_warps(c) / 4 * kAssistantRegisters;
  return std::min((pool - others) / consumers(c) / 8 * 8, kMaxRegisters);
}

int shared_bytes(const KernelConfig& c) {
  const int held = c.keys_outer() ? c.tile_keys : c.tile_queries;
  const int walked = c.keys_outer() ? c.tile_queries : c.tile_keys;
  const int item = tile_bytes(held, c.head_dim, c.types.score) +
                   (c.attends() ? 0 : tile_bytes(held, c.value_dim));
  const int keys = feed_bytes(walked, c.head_dim, c.stages, c.types.key, c.types.score);
  const int values = feed_bytes(walked, c.value_dim, c.value_stages, c.types.value, c.types.weight);
  const int staging = c.staged_output * tile_bytes(held, c.value_dim);
  const int more_keys = (held_key_stages(c) - c.item_stages) * tile_bytes(held, c.head_dim);
  return c.item_stages * item + more_keys + keys + (c.values_in_keys ? 0 : values) + staging +
         (c.keys_outer() ? exchange_bytes(c) : 0) + (c.attends() ? kWideRingBytes : 0) +
         queue_depth(c) * kQueueSlotBytes;
}

int matrix_registers(const KernelConfig& c) {
  const int keys = accumulators(c.head_dim);
  const int values = accumulators(c.value_dim);
  switch (c.kind) {
    case forward:
    case decode:
      return values / column_groups(c) + c.tile_keys * 3 / 4 +
             c.queries_in_registers * keys * static_cast<int>(size_of(c.types.score)) / 4;
    case backward: return (is_wide(c) ? std::max(keys, values) : keys + values) + c.tile_queries;
    case backward_dq: return keys + c.tile_keys;
  }
  fail<InternalError>("unknown kind of kernel");
}

bool fits(const KernelConfig& config) {
  // A tile of a paged cache is whole pages or part of one.
  if (config.kind == decode && !std::has_single_bit(static_cast<unsigned>(config.tile_keys)))
    return false;
  // The assembler checks each instruction against the registers that a thread has at launch.
  const int widest = accumulators(config.value_dim / column_groups(config));
  if (widest + 32 > kRegistersPerLane / warpgroups(config)) return false;
  if (column_groups(config) > 1 && config.tile_queries > kGroupRows) return false;
  return shared_bytes(config) <= kMaxSharedBytes &&
         matrix_registers(config) + kAddressRegisters <= consumer_registers(config);
}

std::span<const Setting> Templates::settings() const { return kSettings; }

Resources Templates::resources(const KernelConfig& config) const {
  if (!fits(config)) {
    fail(
        "config: the {} kernel would need {} bytes of shared memory and {} registers a thread, "
        "but has {} and {}; choose smaller tiles or fewer stages (in decoding tile_keys is a power "
        "of two, and values wider than 256 need tile_queries 64)",
        name_of(config.kind), shared_bytes(config), matrix_registers(config) + kAddressRegisters,
        kMaxSharedBytes, consumer_registers(config));
  }
  return {.threads = warpgroups(config) * kGroupThreads,
          .shared_bytes = shared_bytes(config),
          .dq_turns = consumers(config),
          .tensor_maps = true,
          // With 128 queries a tile it gains nothing.
          .sums_raw_dq = config.fused && !is_wide(config) && config.tile_queries == kGroupRows,
          .clears_dq = config.clear_dq_ahead != 0 && config.fused && !is_wide(config)};
}

}  // namespace flashjit::detail::hopper
