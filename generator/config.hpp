#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <string_view>
#include <vector>

#include "flashjit/plan.hpp"
#include "generator/analysis/analysis.hpp"

namespace flashjit::detail {

enum class KernelKind : std::uint8_t {
  forward,
  backward,     ///< holds keys: dK, dV and, if fused, dQ
  backward_dq,  ///< the split form's second kernel
};

std::string_view name_of(KernelKind kind);

/// How one Hopper kernel is laid out. The `int`s are what PlanOptions::config can override.
struct KernelConfig {
  KernelKind kind = KernelKind::forward;
  int head_dim = 0;
  int value_dim = 0;
  bool fused = false;
  bool deterministic = false;

  int tile_queries = 128;
  int tile_keys = 128;
  int stages = 2;        ///< buffers for the walked K, or Q where the kernel holds keys
  int value_stages = 2;  ///< for the walked V, or dO
  int item_stages = 1;   ///< for the tiles that a work item holds
  int queries_in_registers = 0;
  int guess_peaks = 0;
  int producer_registers = 40;
  int x = 0;

  [[nodiscard]] bool keys_outer() const { return kind == KernelKind::backward; }
  /// One consumer has too few registers for both dK and dV, or dQ does not split evenly.
  [[nodiscard]] bool wide() const;
  [[nodiscard]] bool ordered_dq() const { return fused && deterministic; }
  [[nodiscard]] int consumers() const;
  [[nodiscard]] int consumer_registers() const;
  [[nodiscard]] int threads() const;
  [[nodiscard]] int shared_bytes() const;
  /// By the names that PlanOptions::config takes.
  [[nodiscard]] std::map<std::string, int> settings() const;
};

/// The kernels that a plan needs, in the order that they run. Refuses, by name, what the
/// architecture lacks and an override that is unknown or does not fit.
std::vector<KernelConfig> configure(const Analysis& analysis, const Shape& shape,
                                    const PlanOptions& options, std::string_view arch);

}  // namespace flashjit::detail
