#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <string_view>
#include <vector>

#include "flashjit/plan.hpp"
#include "generator/analysis/analysis.hpp"
#include "generator/architecture.hpp"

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

class Family;

/// What a launch needs.
struct Resources {
  int threads = 0;
  int shared_bytes = 0;
  int blocks_per_multiprocessor = 1;
  int dq_turns = 1;  ///< counters for each tile of queries, if additions to dQ are ordered
  bool tensor_maps = false;
  bool sums_raw_dq = false;  ///< if it may; see fj::BackwardParameters
  bool clears_dq = false;    ///< see templates/hopper/dq_clearing.cuh
};

/// How one kernel is laid out. Its family says which `int`s PlanOptions::config can override.
struct KernelConfig {
  const Family* family = nullptr;
  Architecture architecture{};
  KernelKind kind = KernelKind::forward;
  KernelTypes types{};
  int head_dim = 0;
  int value_dim = 0;
  bool values_in_keys = false;
  bool heads_share_steps = false;  ///< neither the mask nor dropout tells them apart
  bool fused = false;
  bool deterministic = false;
  bool tf32 = false;  ///< fp32 operands are rounded to tf32, not split

  int tile_queries = 128;
  int tile_keys = 128;
  int stages = 2;  ///< buffers for the walked K, or Q where the kernel holds keys
  int queries_in_registers = 0;
  int guess_peaks = 0;        ///< look for the rows' maxima only if a weight is too large
  int section_megabytes = 0;  ///< what the items in flight may reread; 0: by the size of L2

  // Only on Hopper.
  int value_stages = 2;      ///< for the walked V, or dO
  int item_stages = 1;       ///< for the tiles that a work item holds
  int staged_output = 0;     ///< the copy engine stores a 16-bit output, from shared memory
  int skip_blind_warps = 0;  ///< a warp whose rows see nothing of a step computes no weights
  int early_weights = 0;     ///< with guess_peaks, a tile's first weights are found beside P V
  int relay = 0;             ///< some items change blocks part-way, so that all blocks end together
  int clear_dq_ahead = 0;    ///< the fused kernel clears most of the fp32 dQ itself
  int producer_registers = 40;

  // Only in the portable kernels.
  int warps = 4;
  int column_groups = 1;  ///< warps that hold the same rows, and share the results' columns
  int score_groups = 1;   ///< warps that hold the same rows, and share each step's scores
  int blocks = 1;         ///< on a multiprocessor

  Resources resources{};

  [[nodiscard]] bool keys_outer() const { return kind == KernelKind::backward; }
  [[nodiscard]] bool ordered_dq() const { return fused && deterministic; }
  /// An item takes each tile of queries for all its heads before the next.
  [[nodiscard]] bool heads_in_turn() const { return ordered_dq() && heads_share_steps; }
  /// Inputs' gradients are summed in integers, for fixed bits or for fp32's accuracy.
  [[nodiscard]] bool exact_sums() const { return deterministic || types.query == fp32; }
  [[nodiscard]] bool attends() const {
    return kind == KernelKind::forward || kind == KernelKind::decode;
  }
  /// By the names that PlanOptions::config takes.
  [[nodiscard]] std::map<std::string, int> settings() const;
};

/// The values that an override may have, if the kernel then still fits.
struct Setting {
  KernelKind kind;
  std::string_view short_name;
  int KernelConfig::* member;
  int min, max, step;

  [[nodiscard]] std::string name() const;
};

/// The kernels that a plan needs, in the order that they run. Refuses, by name, what the
/// architecture lacks and an override that is unknown or does not fit.
std::vector<KernelConfig> configure(const Analysis& analysis, const Shape& shape,
                                    const PlanOptions& options, const Architecture& architecture);

/// The settings that a plan's kernels can have, whichever passes it has.
std::vector<Setting> settings_of(const Variant& variant, const Shape& shape,
                                 const PlanOptions& options, const Architecture& architecture);

/// Shapes that between them reach every default configuration of any variant.
std::vector<Shape> representative_shapes();

}  // namespace flashjit::detail
