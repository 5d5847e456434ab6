#include "generator/portable/rules.hpp"

#include <algorithm>
#include <array>
#include <bit>
#include <limits>

#include "support/fail.hpp"

namespace flashjit::detail::portable {
namespace {

constexpr int kWarpThreads = 32;
constexpr int kLineBytes = 128;
constexpr int kStripe = 32;
constexpr int kScheduleBytes = 2304;
constexpr int kRegisterFile = 65536;
constexpr int kMaxRegisters = 255;
constexpr int kAddressRegisters = 32;  // the least that a thread needs beside its matrices

using enum KernelKind;
constexpr std::array kSettings{
    Setting{forward, "tile_queries", &KernelConfig::tile_queries, 16, 256, 16},
    Setting{forward, "tile_keys", &KernelConfig::tile_keys, 16, 128, 16},
    Setting{forward, "warps", &KernelConfig::warps, 1, 8, 1},
    Setting{forward, "blocks", &KernelConfig::blocks, 1, 4, 1},
    Setting{forward, "stages", &KernelConfig::stages, 1, 3, 1},
    Setting{forward, "queries_in_registers", &KernelConfig::queries_in_registers, 0, 1, 1},
    Setting{forward, "section_megabytes", &KernelConfig::section_megabytes, 0, 48, 8},
    Setting{backward, "tile_queries", &KernelConfig::tile_queries, 16, 128, 16},
    Setting{backward, "tile_keys", &KernelConfig::tile_keys, 16, 256, 16},
    Setting{backward, "warps", &KernelConfig::warps, 4, 16, 4},
    Setting{backward, "score_groups", &KernelConfig::score_groups, 1, 4, 1},
    Setting{backward, "column_groups", &KernelConfig::column_groups, 1, 8, 1},
    Setting{backward, "blocks", &KernelConfig::blocks, 1, 4, 1},
    Setting{backward, "stages", &KernelConfig::stages, 1, 2, 1},
    Setting{backward, "section_megabytes", &KernelConfig::section_megabytes, 0, 48, 8},
    Setting{backward_dq, "tile_queries", &KernelConfig::tile_queries, 16, 256, 16},
    Setting{backward_dq, "tile_keys", &KernelConfig::tile_keys, 16, 128, 16},
    Setting{backward_dq, "warps", &KernelConfig::warps, 1, 8, 1},
    Setting{backward_dq, "blocks", &KernelConfig::blocks, 1, 4, 1},
    Setting{backward_dq, "stages", &KernelConfig::stages, 1, 2, 1},
    Setting{backward_dq, "section_megabytes", &KernelConfig::section_megabytes, 0, 48, 8},
    Setting{decode, "tile_queries", &KernelConfig::tile_queries, 16, 128, 16},
    Setting{decode, "tile_keys", &KernelConfig::tile_keys, 16, 256, 16},
    Setting{decode, "warps", &KernelConfig::warps, 1, 8, 1},
    Setting{decode, "score_groups", &KernelConfig::score_groups, 1, 8, 1},
    Setting{decode, "blocks", &KernelConfig::blocks, 1, 4, 1},
    Setting{decode, "stages", &KernelConfig::stages, 2, 6, 1},
    Setting{decode, "queries_in_registers", &KernelConfig::queries_in_registers, 0, 1, 1},
};

int bytes_of(DType type) { return static_cast<int>(size_of(type)); }
int held_rows(const KernelConfig& c) { return c.keys_outer() ? c.tile_keys : c.tile_queries; }
int walked_rows(const KernelConfig& c) { return c.keys_outer() ? c.tile_queries : c.tile_keys; }
bool is_power_of_two(int x) { return std::has_single_bit(static_cast<unsigned>(x)); }

int tile_bytes(int rows, int width, DType type) {
  return rows * round_up(round_up(width, 16) * bytes_of(type), kLineBytes);
}

int stage_bytes(const KernelConfig& c) {
  return tile_bytes(walked_rows(c), c.head_dim, c.types.key) +
         (c.values_in_keys ? 0 : tile_bytes(walked_rows(c), c.value_dim, c.types.value));
}

int striped_width(int width, int groups) {
  return groups == 1 ? round_up(width, 16) : round_up(width, groups * kStripe) / groups;
}

/// Of each thread, for a result that warps divide so.
int sum_registers(int rows, int width, Division division) {
  return rows / division.row_groups * striped_width(width, division.column_groups) / kWarpThreads;
}

/// The registers of a thread that hold matrices.
int matrix_registers(const KernelConfig& c) {
  const int rows = held_rows(c) / row_groups(c);
  const int scores = rows * walked_rows(c) / c.score_groups / kWarpThreads;
  const int keys = sum_registers(rows, c.head_dim, {1, 1});
  if (c.attends()) {
    return scores + sum_registers(rows, c.value_dim / c.column_groups, {1, 1}) +
           c.queries_in_registers * keys * bytes_of(c.types.score) / 4;
  }
  if (!c.keys_outer()) return 2 * scores + keys;
  const Division division{c.warps / c.column_groups, c.column_groups};
  const int dq = c.fused ? sum_registers(c.tile_queries, c.head_dim, dq_division(c)) : 0;
  return sum_registers(c.tile_keys, c.head_dim, division) +
         sum_registers(c.tile_keys, c.value_dim, division) + std::max(2 * scores, dq);
}

/// What the warps' numbers and the tiles' sizes must satisfy.
std::string_view broken_rule(const KernelConfig& c) {
  if (!is_power_of_two(c.warps) || !is_power_of_two(c.score_groups) ||
      !is_power_of_two(c.column_groups)) {
    return "warps, score_groups and column_groups to be powers of two";
  }
  if (row_groups(c) == 0 || c.column_groups > c.warps) return "at least as many warps as groups";
  if (held_rows(c) % (kSlabRows * row_groups(c)) != 0 ||
      walked_rows(c) % (kSlabRows * c.score_groups) != 0 || walked_rows(c) > 128 * c.score_groups) {
    return "each warp's share of the scores to be a multiple of 16 each way, and at most 128 wide";
  }
  if (c.keys_outer() && (!is_power_of_two(c.tile_queries) || !is_power_of_two(c.tile_keys) ||
                         c.tile_keys * c.column_groups < kSlabRows * c.warps)) {
    return "tiles that are powers of two, with 16 keys or more for each of warps / column_groups";
  }
  if (c.kind != decode) return {};
  if (!is_power_of_two(c.tile_keys) || c.tile_keys < 4 * c.warps || c.tile_keys > 32 * c.warps) {
    return "tile_keys to be a power of two, from 4 to 32 for each warp";
  }
  const int partial_bytes = (kSlabRows * round_up(c.value_dim / c.column_groups, 16) + 128) * 4;
  if (c.score_groups > 1 && partial_bytes * c.warps / c.score_groups > stage_bytes(c)) {
    return "a tile of K and V to have room for one score group's results";
  }
  return {};
}

}  // namespace

int row_groups(const KernelConfig& c) {
  // A small tile of keys leaves some warps out of the scores, but not out of dK and dV.
  if (c.keys_outer()) return std::min(c.warps / c.score_groups, c.tile_keys / kSlabRows);
  return c.warps / c.score_groups / c.column_groups;
}

Division dq_division(const KernelConfig& c) {
  Division best{};
  int least_cost = std::numeric_limits<int>::max();
  for (int groups = 1; groups <= c.warps; groups *= 2) {
    const Division division{std::min(c.warps / groups, c.tile_queries / kSlabRows), groups};
    const int slabs = c.tile_queries / kSlabRows / division.row_groups;
    const int blocks = striped_width(c.head_dim, groups) / 16;
    // A warp's products and loads in each round.
    if (const int cost = 2 * slabs * blocks + slabs + blocks; cost < least_cost) {
      least_cost = cost;
      best = division;
    }
  }
  return best;
}

bool exchanges_scores(const KernelConfig& c) { return c.score_groups > 1 || c.column_groups > 1; }

int shared_bytes(const KernelConfig& c) {
  int bytes = c.stages * stage_bytes(c) + tile_bytes(held_rows(c), c.head_dim, c.types.score) +
              kScheduleBytes;
  if (c.attends()) return bytes + round_up(4 * c.tile_queries, kLineBytes);
  bytes += tile_bytes(held_rows(c), c.value_dim, c.types.value);
  if (!c.keys_outer()) return bytes;
  const int score_tiles = exchanges_scores(c) ? 2 : int{c.fused};
  return bytes + c.stages * c.tile_queries * 2 * 4 +
         std::max(score_tiles * tile_bytes(c.tile_keys, c.tile_queries, c.types.weight),
                  kLineBytes);
}

std::string obstacle(const KernelConfig& c, int spare_registers) {
  if (const std::string_view rule = broken_rule(c); !rule.empty()) {
    return fmt::format("needs {}", rule);
  }
  const int bytes = c.architecture.shared_bytes_each(c.blocks);
  const int registers =
      std::min(kRegisterFile / (c.warps * kWarpThreads * c.blocks) / 8 * 8, kMaxRegisters);
  const int needed = matrix_registers(c) + spare_registers;
  if (shared_bytes(c) <= bytes && needed <= registers) return {};
  return fmt::format(
      "would need {} bytes of shared memory and {} registers a thread, but on {} it has {} and {}",
      shared_bytes(c), needed, c.architecture.label, bytes, registers);
}

std::span<const Setting> Templates::settings() const { return kSettings; }

Resources Templates::resources(const KernelConfig& config) const {
  if (const std::string reason = obstacle(config, kAddressRegisters); !reason.empty()) {
    fail("config: the {} kernel {}; choose other tiles, warps, blocks or stages",
         name_of(config.kind), reason);
  }
  return {.threads = config.warps * kWarpThreads,
          .shared_bytes = shared_bytes(config),
          .blocks_per_multiprocessor = config.blocks};
}

}  // namespace flashjit::detail::portable
