#include "generator/config_rules.hpp"

#include <algorithm>
#include <array>
#include <bit>

#include "support/fail.hpp"

namespace flashjit::detail {
namespace {

constexpr int kGroupThreads = 128;
constexpr int kRegistersPerLane = 512;  // in each quarter of a multiprocessor
constexpr int kQueueSlotBytes = 192;    // a step, and its share of the barriers
constexpr int kMaxRegisters = 240;
constexpr int kWideStages = 2;
constexpr int kAddressRegisters = 26;  // the least that a consumer needs beside its matrices

struct Setting {
  KernelKind kind;
  std::string_view name;
  int KernelConfig::* member;
  int min, max, step;

  [[nodiscard]] std::string full_name() const { return fmt::format("{}.{}", name_of(kind), name); }
};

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
    Setting{forward, "producer_registers", &KernelConfig::producer_registers, 24, 56, 8},
    Setting{forward, "section_megabytes", &KernelConfig::section_megabytes, 0, 48, 8},
    Setting{backward, "section_megabytes", &KernelConfig::section_megabytes, 0, 48, 8},
    Setting{backward_dq, "section_megabytes", &KernelConfig::section_megabytes, 0, 48, 8},
    Setting{backward, "stages", &KernelConfig::stages, 2, 4, 1},
    Setting{backward, "value_stages", &KernelConfig::value_stages, 2, 4, 1},
    Setting{backward, "item_stages", &KernelConfig::item_stages, 1, 2, 1},
    Setting{backward, "producer_registers", &KernelConfig::producer_registers, 24, 56, 8},
    Setting{backward_dq, "tile_queries", &KernelConfig::tile_queries, 128, 192, 64},
    Setting{backward_dq, "tile_keys", &KernelConfig::tile_keys, 32, 240, 16},
    Setting{backward_dq, "stages", &KernelConfig::stages, 2, 4, 1},
    Setting{backward_dq, "value_stages", &KernelConfig::value_stages, 1, 4, 1},
    Setting{backward_dq, "item_stages", &KernelConfig::item_stages, 1, 2, 1},
    Setting{backward_dq, "producer_registers", &KernelConfig::producer_registers, 24, 56, 8},
    Setting{decode, "tile_queries", &KernelConfig::tile_queries, 64, 128, 64},
    Setting{decode, "tile_keys", &KernelConfig::tile_keys, 32, 128, 32},
    Setting{decode, "early_weights", &KernelConfig::early_weights, 0, 1, 1},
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

int warpgroups(const KernelConfig& c) { return 1 + c.consumers() + c.assistant_warps() / 4; }

int accumulators(int width) { return round_up(width, 16) / 2; }

/// What the consumers of a kernel that holds keys pass on, and the queries' statistics.
int exchange_bytes(const KernelConfig& c) {
  constexpr int kFloatBlock = kGroupRows * kSlabColumns * 4;
  const int ds = 2 * tile_bytes(c.tile_keys, c.tile_queries);
  const int statistics = c.stages * c.tile_queries * 2 * 4;
  if (c.wide()) return statistics + ds + kFloatBlock;
  return statistics + (c.fused ? ds + c.consumers() * kFloatBlock : 0);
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

bool KernelConfig::wide() const {
  const int padded = round_up(head_dim, kSlabColumns);
  return keys_outer() && (padded > 128 || value_dim > padded);
}

int KernelConfig::consumers() const {
  return keys_outer() ? 2 : tile_queries / kGroupRows * column_groups();
}

int KernelConfig::assistant_warps() const {
  if (types.key != types.score) return 4;
  return types.value != types.weight || (fused && !wide()) ? 2 : 0;
}

int KernelConfig::steps_in_flight() const {
  return stages + (types.key != types.score ? kWideStages : 0);
}

int KernelConfig::threads() const { return warpgroups(*this) * kGroupThreads; }

int KernelConfig::consumer_registers() const {
  const int groups = warpgroups(*this);
  const int pool = kRegistersPerLane / groups / 8 * 8 * groups;
  const int others = producer_registers + assistant_warps() / 4 * kAssistantRegisters;
  return std::min((pool - others) / consumers() / 8 * 8, kMaxRegisters);
}

int KernelConfig::shared_bytes() const {
  const int held = keys_outer() ? tile_keys : tile_queries;
  const int walked = keys_outer() ? tile_queries : tile_keys;
  const int item =
      tile_bytes(held, head_dim, types.score) + (attends() ? 0 : tile_bytes(held, value_dim));
  return item_stages * item + feed_bytes(walked, head_dim, stages, types.key, types.score) +
         (values_in_keys ? 0
                         : feed_bytes(walked, value_dim, value_stages, types.value, types.weight)) +
         (keys_outer() ? exchange_bytes(*this) : 0) + queue_depth() * kQueueSlotBytes;
}

std::map<std::string, int> KernelConfig::settings() const {
  std::map<std::string, int> values;
  for (const Setting& setting : kSettings) {
    if (setting.kind == kind) values[setting.full_name()] = this->*setting.member;
  }
  return values;
}

int matrix_registers(const KernelConfig& c) {
  const int keys = accumulators(c.head_dim);
  const int values = accumulators(c.value_dim);
  switch (c.kind) {
    case forward:
    case decode:
      return values / c.column_groups() + c.tile_keys * (3 + c.early_weights) / 4 +
             c.queries_in_registers * keys * static_cast<int>(size_of(c.types.score)) / 4;
    case backward: return (c.wide() ? std::max(keys, values) : keys + values) + c.tile_queries;
    case backward_dq: return keys + c.tile_keys;
  }
  fail<InternalError>("unknown kind of kernel");
}

bool fits(const KernelConfig& config) {
  // A tile of a paged cache is whole pages or part of one.
  if (config.kind == decode && !std::has_single_bit(static_cast<unsigned>(config.tile_keys)))
    return false;
  // The assembler checks each instruction against the registers that a thread has at launch.
  const int widest = accumulators(config.value_dim / config.column_groups());
  if (widest + 32 > kRegistersPerLane / warpgroups(config)) return false;
  if (config.column_groups() > 1 && config.tile_queries > kGroupRows) return false;
  return config.shared_bytes() <= kMaxSharedBytes &&
         matrix_registers(config) + kAddressRegisters <= config.consumer_registers();
}

std::vector<SettingRange> setting_ranges() {
  std::vector<SettingRange> ranges;
  for (const Setting& s : kSettings) ranges.push_back({s.full_name(), s.min, s.max, s.step});
  return ranges;
}

void check_override_names(const std::map<std::string, int>& overrides) {
  for (const auto& entry : overrides) {
    const auto matches = [&](const Setting& setting) { return setting.full_name() == entry.first; };
    if (std::ranges::any_of(kSettings, matches)) continue;
    std::string known;
    for (const Setting& setting : kSettings)
      known += (known.empty() ? "" : ", ") + setting.full_name();
    fail("config: there is no setting '{}'; expected one of {}", entry.first, known);
  }
}

void apply_overrides(KernelConfig& config, const std::map<std::string, int>& overrides) {
  for (const Setting& setting : kSettings) {
    if (setting.kind != config.kind) continue;
    const auto found = overrides.find(setting.full_name());
    if (found == overrides.end()) continue;
    const int value = found->second;
    if (value < setting.min || value > setting.max || (value - setting.min) % setting.step != 0) {
      fail("config: {} is {}; expected {} to {} in steps of {}", found->first, value, setting.min,
           setting.max, setting.step);
    }
    config.*setting.member = value;
  }
  if (!fits(config)) {
    fail(
        "config: the {} kernel would need {} bytes of shared memory and {} registers a thread, "
        "but has {} and {}; choose smaller tiles or fewer stages (in decoding tile_keys is a power "
        "of "
        "two, and values wider than 256 need tile_queries 64)",
        name_of(config.kind), config.shared_bytes(), matrix_registers(config) + kAddressRegisters,
        kMaxSharedBytes, config.consumer_registers());
  }
}

}  // namespace flashjit::detail
