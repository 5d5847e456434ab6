#include "generator/portable/rules.hpp"

#include <algorithm>
#include <bit>
#include <limits>

#include <fmt/core.h>

namespace flashjit::detail::portable {
namespace {

constexpr int kLineBytes = 128;
constexpr int kStripe = 32;
constexpr int kScheduleBytes = 2304;
constexpr int kDivisionBytes = 128;  // more of the schedule, in decoding
constexpr int kRegisterFile = 65536;
constexpr int kMaxRegisters = 255;

int bytes_of(DType type) { return static_cast<int>(size_of(type)); }
int held_rows(const Config& c) { return c.keys_outer() ? c.tile_keys : c.tile_queries; }
int walked_rows(const Config& c) { return c.keys_outer() ? c.tile_queries : c.tile_keys; }
bool is_power_of_two(int x) { return std::has_single_bit(static_cast<unsigned>(x)); }

/// dK and dV are products of their own, which all warps share, whichever have found the scores.
bool finds_dkv(const Config& c) { return c.kind == KernelKind::backward; }

int tile_bytes(int rows, int width, DType type) {
  return rows * round_up(round_up(width, 16) * bytes_of(type), kLineBytes);
}

int stage_bytes(const Config& c) {
  const bool loads_once = c.values_in_keys && (c.attends() || c.gathers_keys());
  return tile_bytes(walked_rows(c), c.head_dim, c.types.key) +
         (loads_once ? 0 : tile_bytes(walked_rows(c), c.value_dim, c.types.value));
}

int striped_width(int width, int groups) {
  return groups == 1 ? round_up(width, 16) : round_up(width, groups * kStripe) / groups;
}

/// Of each thread, for a result that warps divide so.
int sum_registers(int rows, int width, Division division) {
  return rows / division.row_groups * striped_width(width, division.column_groups) / kWarpThreads;
}

/// The registers of a thread that hold matrices.
int matrix_registers(const Config& c) {
  const int rows = held_rows(c) / row_groups(c);
  const int scores = rows * walked_rows(c) / c.score_groups / kWarpThreads;
  const int keys = sum_registers(rows, c.head_dim, {1, 1});
  if (c.attends()) {
    return scores + sum_registers(rows, c.value_dim / c.column_groups, {1, 1}) +
           c.queries_in_registers * keys * bytes_of(c.types.score) / 4;
  }
  if (!finds_dkv(c)) return 2 * scores + sum_registers(rows, c.head_dim, {1, c.column_groups});
  const Division division{c.warps / c.column_groups, c.column_groups};
  if (c.gathers_keys()) {
    constexpr int kKeyGradients = 32;
    return sum_registers(c.tile_queries, c.head_dim, division) +
           std::max(2 * scores, kKeyGradients);
  }
  const int dq = c.fused ? sum_registers(c.tile_queries, c.head_dim, dq_division(c)) : 0;
  return sum_registers(c.tile_keys, c.head_dim, division) +
         sum_registers(c.tile_keys, c.value_dim, division) + std::max(2 * scores, dq);
}

/// What the warps' numbers and the tiles' sizes must satisfy.
std::string_view broken_rule(const Config& c) {
  if (!is_power_of_two(c.warps) || !is_power_of_two(c.score_groups) ||
      !is_power_of_two(c.column_groups)) {
    return "warps, score_groups and column_groups to be powers of two";
  }
  if (row_groups(c) == 0 || c.column_groups > c.warps) return "at least as many warps as groups";
  if (held_rows(c) % (kMTileRows * row_groups(c)) != 0 ||
      walked_rows(c) % (kMTileRows * c.score_groups) != 0 ||
      walked_rows(c) > 128 * c.score_groups) {
    return "each warp's share of the scores to be a multiple of 16 each way, and at most 128 wide";
  }
  if (finds_dkv(c) && (!is_power_of_two(c.tile_queries) || !is_power_of_two(c.tile_keys) ||
                       held_rows(c) * c.column_groups < kMTileRows * c.warps)) {
    return "tiles that are powers of two, with 16 rows or more for each of warps / column_groups";
  }
  if (!c.packs_heads()) return {};
  if (!is_power_of_two(c.tile_keys) || c.tile_keys < 4 * c.warps || c.tile_keys > 32 * c.warps) {
    return "tile_keys to be a power of two, from 4 to 32 for each warp";
  }
  if (!c.attends()) return {};
  if (c.stages < 2) return "two stages or more";
  const int partial_bytes = (kMTileRows * round_up(c.value_dim / c.column_groups, 16) + 128) * 4;
  if (c.score_groups > 1 && partial_bytes * c.warps / c.score_groups > stage_bytes(c)) {
    return "a tile of K and V to have room for one score group's results";
  }
  return {};
}

}  // namespace

int row_groups(const Config& c) {
  // A small tile leaves some warps out of the scores, but not out of the gradients.
  if (finds_dkv(c)) return std::min(c.warps / c.score_groups, held_rows(c) / kMTileRows);
  return c.warps / c.score_groups / c.column_groups;
}

Division dq_division(const Config& c) {
  Division best{};
  int least_cost = std::numeric_limits<int>::max();
  for (int groups = 1; groups <= c.warps; groups *= 2) {
    const Division division{std::min(c.warps / groups, c.tile_queries / kMTileRows), groups};
    const int m_tiles = c.tile_queries / kMTileRows / division.row_groups;
    const int blocks = striped_width(c.head_dim, groups) / 16;
    // A warp's products and loads in each round.
    if (const int cost = 2 * m_tiles * blocks + m_tiles + blocks; cost < least_cost) {
      least_cost = cost;
      best = division;
    }
  }
  return best;
}

bool exchanges_scores(const Config& c) { return c.score_groups > 1 || c.column_groups > 1; }

int shared_bytes(const Config& c) {
  int bytes = c.stages * stage_bytes(c) + tile_bytes(held_rows(c), c.head_dim, c.types.score) +
              kScheduleBytes + (c.has_lists() ? kLineBytes : 0) +
              (c.kind == KernelKind::decode ? kDivisionBytes : 0);
  if (c.gathers_keys())
    bytes += round_up(std::max(c.stages.value, 2) * c.tile_keys * 4, kLineBytes);
  if (c.attends()) return bytes + round_up(4 * c.tile_queries, kLineBytes);
  bytes += tile_bytes(held_rows(c), c.value_dim, c.types.value);
  if (c.gathers_keys()) return bytes + 2 * tile_bytes(c.tile_queries, c.tile_keys, c.types.weight);
  if (!c.keys_outer()) return bytes;
  const int score_tiles = exchanges_scores(c) ? 2 : int{c.fused};
  return bytes + c.stages * c.tile_queries * 2 * 4 +
         std::max(score_tiles * tile_bytes(c.tile_keys, c.tile_queries, c.types.weight),
                  kLineBytes);
}

std::string obstacle(const Config& c, int spare_registers) {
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

}  // namespace flashjit::detail::portable
