#pragma once

#include <array>
#include <bit>
#include <cstdint>
#include <map>
#include <span>
#include <string>
#include <string_view>
#include <vector>

/// The settings of a family's kernels, which PlanOptions::config overrides and the tuner searches.
namespace flashjit::detail {

enum class KernelKind : std::uint8_t {
  forward,
  backward,     ///< holds keys: dK, dV and, if fused, dQ
  backward_dq,  ///< the split form's second kernel
  decode,       ///< the forward kernel on a KV cache
  backward_ds,  ///< in place of `backward_dq`, where `backward` has stored dS
};

/// Which of a plan's kernels it is.
struct KernelRole {
  KernelKind kind;
  /// Decoding's second kernel, for the requests whose queries do not fit one tile of the first.
  bool prefill = false;
};

std::string_view name_of(KernelRole role);

using Overrides = std::map<std::string, int>;

/// The values that an override may have, if the kernel then still fits. None by default.
struct Allowed {
  int min = 0, max = -1, step = 1;
};

/// A row of a family's table, which is a struct of nothing else. The host uses it as an `int`, and
/// the templates have `tile_keys` as `Config::kTileKeys`.
struct Setting {
  std::string_view name;
  int value;
  Allowed allowed[5];  ///< by KernelKind
  bool only_on_host = false;

  operator int() const { return value; }  // NOLINT(google-explicit-constructor)
  Setting& operator=(int changed) {
    value = changed;
    return *this;
  }
};

/// What the items in flight may reread; 0: by the size of L2. Every table has this row.
constexpr Setting kSectionMegabytes{
    "section_megabytes", 0, {{0, 48, 8}, {0, 48, 8}, {0, 48, 8}}, true};

template <class Table>
using RowsOf = std::array<Setting, sizeof(Table) / sizeof(Setting)>;

template <class Table>
std::vector<Setting> rows_of(const Table& table) {
  const auto rows = std::bit_cast<RowsOf<Table>>(table);
  return {rows.begin(), rows.end()};
}

/// With the values that they start from.
template <class Table>
std::vector<Setting> rows_of() {
  return rows_of(Table{});
}

/// One kernel's setting, as users name it: "forward.tile_keys".
struct KernelSetting : Allowed {
  std::string name;
  int value;
};

/// Those of `rows` that a kernel of this kind lets users override.
std::vector<KernelSetting> settings_of(KernelRole role, std::span<const Setting> rows);

/// Refuses a value that is not allowed.
void override_rows(std::span<Setting> rows, KernelRole role, const Overrides& overrides);

template <class Table>
void override_table(Table& table, KernelRole role, const Overrides& overrides) {
  auto rows = std::bit_cast<RowsOf<Table>>(table);
  override_rows(rows, role, overrides);
  table = std::bit_cast<Table>(rows);
}

/// The first override that starts with `prefix` and is not among `settings`; null if none is.
/// Settings that an earlier release had do not count, so what names them stays in force.
const std::string* find_unknown(const Overrides& overrides, std::span<const KernelSetting> settings,
                                std::string_view prefix = {});

}  // namespace flashjit::detail
