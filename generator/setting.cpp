#include "generator/setting.hpp"

#include <algorithm>

#include "support/fail.hpp"

namespace flashjit::detail {
namespace {

/// Programs, manifests and tuning databases may name these where the family no longer has them.
constexpr std::string_view kRetired[] = {"forward.queries_in_registers",
                                         "forward.skip_blind_warps"};

}  // namespace

std::string_view name_of(KernelRole role) {
  if (role.prefill) return "prefill";
  return std::array{"forward", "backward", "backward_dq", "decode",
                    "backward_ds"}[static_cast<int>(role.kind)];
}

std::vector<KernelSetting> settings_of(KernelRole role, std::span<const Setting> rows) {
  std::vector<KernelSetting> settings;
  for (const Setting& row : rows) {
    const Allowed allowed = row.allowed[static_cast<int>(role.kind)];
    if (allowed.min > allowed.max) continue;
    settings.push_back({allowed, fmt::format("{}.{}", name_of(role), row.name), row.value});
  }
  return settings;
}

void override_rows(std::span<Setting> rows, KernelRole role, const Overrides& overrides) {
  for (Setting& row : rows) {
    const auto [min, max, step] = row.allowed[static_cast<int>(role.kind)];
    const auto found = overrides.find(fmt::format("{}.{}", name_of(role), row.name));
    if (found == overrides.end() || min > max) continue;
    const auto& [name, value] = *found;
    if (value < min || value > max || (value - min) % step != 0) {
      fail("config: {} is {}; expected {} to {} in steps of {}", name, value, min, max, step);
    }
    row = value;
  }
}

const std::string* find_unknown(const Overrides& overrides, std::span<const KernelSetting> settings,
                                std::string_view prefix) {
  for (const auto& [name, value] : overrides) {
    if (name.starts_with(prefix) && std::ranges::count(kRetired, name) == 0 &&
        std::ranges::count(settings, name, &KernelSetting::name) == 0) {
      return &name;
    }
  }
  return nullptr;
}

}  // namespace flashjit::detail
