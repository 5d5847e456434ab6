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
int weights_bytes(const Config& c) {
  return column_groups(c) > 1 ? kGroupRows * (2 * c.tile_keys + 5 * 4) : 0;
}

}  // namespace

bool is_wide(const KernelSpec& c) {
  const int padded = round_up(c.head_dim, kAtomColumns);
  return c.keys_outer() &&
         (padded > 128 || c.value_dim > padded || !c.suits_lists(kGroupRows, 2 * kGroupRows));
}

int column_groups(const Config& c) { return c.value_dim > 256 ? 2 : 1; }

int front_columns(const Config& c) {
  return c.attends() && c.values_in_keys && column_groups(c) > 1 ? c.value_dim / 2 : 0;
}

int consumers(const Config& c) {
  return c.keys_outer() ? 2 : c.tile_queries / kGroupRows * column_groups(c);
}

int assistant_warps(const Config& c) {
  if (c.attends() && column_groups(c) > 1) return 0;  // the second consumer widens
  if (c.types.key != c.types.score) return 4;
  return c.types.value != c.types.weight || c.fused ? 2 : 0;
}

int warpgroups(const Config& c) { return 1 + consumers(c) + assistant_warps(c) / 4; }

int steps_in_flight(const Config& c) {
  return c.stages + (c.types.key != c.types.score ? kWideStages : 0);
}

int held_key_stages(const Config& c) { return c.fused ? 2 : c.item_stages; }

int queue_depth(const Config& c) { return steps_in_flight(c) > 4 ? 16 : 8; }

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
  const int held = c.keys_outer() ? c.tile_keys : c.tile_queries;
  const int walked = c.keys_outer() ? c.tile_queries : c.tile_keys;
  const int item = tile_bytes(held, c.head_dim, c.types.score) +
                   (c.attends() ? 0 : tile_bytes(held, c.value_dim));
  const int front = front_columns(c);
  const int keys = feed_bytes(walked, c.head_dim - front, c.stages, c.types.key, c.types.score) +
                   feed_bytes(walked, front, c.stages, c.types.key, c.types.score);
  const int values = feed_bytes(walked, c.value_dim, c.value_stages, c.types.value, c.types.weight);
  const int staging = c.staged_output * tile_bytes(held, c.value_dim);
  const int more_keys = (held_key_stages(c) - c.item_stages) * tile_bytes(held, c.head_dim);
  return c.item_stages * item + more_keys + keys + (c.values_in_keys ? 0 : values) + staging +
         (c.keys_outer() ? exchange_bytes(c) : 0) +
         (c.attends() ? kWideRingBytes + weights_bytes(c) : 0) +
         (c.kind == KernelKind::decode ? kDivisionBytes : 0) + queue_depth(c) * kQueueSlotBytes +
         (c.has_lists() ? kListBytes : 0) + staging_bytes(c);
}

int matrix_registers(const Config& c) {
  const int keys = accumulators(c.head_dim);
  const int values = accumulators(c.value_dim);
  if (c.attends()) return values / column_groups(c) + c.tile_keys * 3 / 4;
  if (!c.keys_outer()) return keys + c.tile_keys;
  return (is_wide(c) ? std::max(keys, values) : keys + values) + c.tile_queries;
}

// With 128 queries a tile it gains nothing.
bool sums_raw_dq(const Config& c) { return c.fused && c.tile_queries == kGroupRows; }

bool fits(const Config& config) {
  // The boxes that copy a cache's pages must divide a tile.
  if (config.kind == KernelKind::decode &&
      !std::has_single_bit(static_cast<unsigned>(config.tile_keys)))
    return false;
  // The assembler checks each instruction against the registers that a thread has at launch.
  const int widest = accumulators(config.value_dim / column_groups(config));
  if (widest + 32 > kRegistersPerLane / warpgroups(config)) return false;
  if (column_groups(config) > 1 && config.tile_queries > kGroupRows) return false;
  return shared_bytes(config) <= kMaxSharedBytes &&
         matrix_registers(config) + kAddressRegisters <= consumer_registers(config);
}

}  // namespace flashjit::detail::hopper
