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
  decode,       ///< the forward kernel on a KV cache
};

std::string_view name_of(KernelKind kind);

/// The types of the tensors in memory, and of the operands of the two products.
struct KernelTypes {
  DType query, key, value, out;
  DType score;   ///< of Q K'
  DType weight;  ///< of P V

  [[nodiscard]] bool has_fp8() const { return size_of(key) == 1; }
};

/// How one Hopper kernel is laid out. The `int`s are what PlanOptions::config can override.
struct KernelConfig {
  KernelKind kind = KernelKind::forward;
  KernelTypes types{};
  int head_dim = 0;
  int value_dim = 0;
  bool values_in_keys = false;
  bool fused = false;
  bool deterministic = false;

  int tile_queries = 128;
  int tile_keys = 128;
  int stages = 2;        ///< buffers for the walked K, or Q where the kernel holds keys
  int value_stages = 2;  ///< for the walked V, or dO
  int item_stages = 1;   ///< for the tiles that a work item holds
  int queries_in_registers = 0;
  int guess_peaks = 0;    ///< look for the rows' maxima only if the weights overflow
  int early_weights = 0;  ///< compute the weights while the last step's still meet V
  int producer_registers = 40;
  int section_megabytes = 0;  ///< what the items in flight may reread; 0: by the size of L2

  [[nodiscard]] bool keys_outer() const { return kind == KernelKind::backward; }
  /// One consumer has too few registers for both dK and dV, or dQ does not split evenly.
  [[nodiscard]] bool wide() const;
  [[nodiscard]] bool ordered_dq() const { return fused && deterministic; }
  [[nodiscard]] bool attends() const {
    return kind == KernelKind::forward || kind == KernelKind::decode;
  }
  /// How many consumers share the output's columns, and so the same rows.
  [[nodiscard]] int column_groups() const { return value_dim > 256 ? 2 : 1; }
  [[nodiscard]] int consumers() const;
  /// Those that add dQ or widen fp8: none, two of the producers, or a warpgroup of their own.
  [[nodiscard]] int assistant_warps() const;
  /// How far the loads can be ahead of the consumers.
  [[nodiscard]] int steps_in_flight() const;
  [[nodiscard]] int queue_depth() const { return steps_in_flight() > 4 ? 16 : 8; }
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

/// Shapes that between them reach every default configuration of `variant`.
std::vector<Shape> representative_shapes(const Variant& variant);

}  // namespace flashjit::detail
