#pragma once

#include <map>
#include <string>
#include <vector>

#include "generator/config.hpp"

/// What the Hopper templates can do, as against what is fastest.
namespace flashjit::detail {

constexpr int kSlabColumns = 64;
constexpr int kGroupRows = 64;
constexpr int kAssistantRegisters = 56;
constexpr int kMaxSharedBytes = 232448;

constexpr int round_up(int value, int multiple) {
  return (value + multiple - 1) / multiple * multiple;
}

/// The registers of a consumer thread that hold matrices, which cannot be spilled.
int matrix_registers(const KernelConfig& config);
/// Whether shared memory and registers suffice.
bool fits(const KernelConfig& config);

/// The values that an override may have, if the kernel then still fits.
struct SettingRange {
  std::string name;
  int min, max, step;
};
std::vector<SettingRange> setting_ranges();

/// Refuses a name that no kernel has.
void check_override_names(const std::map<std::string, int>& overrides);
/// Applies those that are meant for this kernel, and refuses a result that it cannot run.
void apply_overrides(KernelConfig& config, const std::map<std::string, int>& overrides);

}  // namespace flashjit::detail
