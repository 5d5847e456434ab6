#pragma once

#include <map>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "flashjit/plan.hpp"
#include "generator/analysis/analysis.hpp"
#include "generator/architecture.hpp"
#include "generator/setting.hpp"

namespace flashjit::detail {

struct Launcher;

/// The types of the tensors in memory, and of the operands of the two products.
struct KernelTypes {
  DType query, key, value, out;
  DType score;   ///< of Q K'
  DType weight;  ///< of P V

  [[nodiscard]] bool has_fp8() const { return size_of(key) == 1; }
};

/// What one kernel is to do, in any family.
struct KernelSpec {
  Architecture architecture;
  KernelKind kind;
  KernelTypes types;
  int head_dim;
  int value_dim;
  bool values_in_keys;
  bool masked;
  bool heads_share_steps;  ///< neither the mask nor dropout tells them apart
  bool tf32;               ///< fp32 operands are rounded to tf32, not split
  BlockSize block_size{};
  int tile_element_bytes = 0;        ///< of the score function's read that is worth staging
  bool skips_hidden_scores = false;  ///< see with_hidden_scores()
  bool fused = false;
  bool deterministic = false;
  /// In the split form: the kernel that holds queries, whose rows run as a bias's do, gives the
  /// gradients of the tiles that are read.
  bool tiles_by_queries = false;
  /// Each query has a list of its own, but an item holds a block of keys and walks those that name
  /// it.
  bool gathers_queries = false;
  bool prefill = false;  ///< see KernelRole

  [[nodiscard]] KernelRole role() const { return {kind, prefill}; }
  [[nodiscard]] bool has_lists() const { return block_size.q != 0; }
  /// Each query has a list of its own, and a work item is some heads of one query.
  [[nodiscard]] bool gathers_keys() const { return block_size.q == 1 && !gathers_queries; }
  /// In the forward pass the gathered queries are a tile's rows, and in the backward pass its
  /// columns.
  [[nodiscard]] bool gathers_rows() const { return gathers_queries && attends(); }
  /// A tile has a place for each head of each of its queries.
  [[nodiscard]] bool packs_heads() const { return kind == KernelKind::decode || block_size.q == 1; }
  /// A tile must lie within one block of the lists, unless its keys are gathered.
  [[nodiscard]] bool suits_lists(int tile_queries, int tile_keys) const {
    if (gathers_queries) return block_size.kv % tile_keys == 0;
    return gathers_keys() || (block_size.q % tile_queries == 0 && block_size.kv % tile_keys == 0);
  }
  [[nodiscard]] bool keys_outer() const { return kind == KernelKind::backward && !gathers_keys(); }
  [[nodiscard]] bool ordered_dq() const { return fused && deterministic; }
  /// An item takes each tile of queries for all its heads before the next.
  [[nodiscard]] bool interleaves_heads() const { return ordered_dq() && heads_share_steps; }
  /// What atomics sum is summed in integers, for fixed bits or for fp32's accuracy.
  [[nodiscard]] bool exact_sums() const { return deterministic || types.query == fp32; }
  [[nodiscard]] bool attends() const {
    return kind == KernelKind::forward || kind == KernelKind::decode;
  }
};

/// What the runtime needs to divide a call into work items, and to launch blocks for them.
struct Geometry {
  int tile_queries;
  int tile_keys;
  int section_megabytes;
  int threads;
  int shared_bytes;
  int blocks_per_multiprocessor = 1;
  int stacked_heads = 1;          ///< at most: each then has an equal run of a forward tile's rows
  bool short_first_tile = false;  ///< see fj::short_tile_lead
  bool draws_heads = false;       ///< it can draw an item for several heads at once
  int dq_semaphores = 1;  ///< counters for each tile of queries, if additions to dQ are ordered
  /// The backward kernel's items all add to the same fp32 sums of dK and dV.
  bool shares_key_sums = false;
  /// Of the split form: a call may pass dS from one kernel to the other, through the workspace.
  bool passes_ds = false;
};

/// The members of a kernel's `struct Config`.
class Constants {
 public:
  void type(std::string_view name, DType value);
  void number(std::string_view name, int value);
  void flag(std::string_view name, bool value);
  void setting(const Setting& row);
  [[nodiscard]] const std::string& text() const { return text_; }

 private:
  std::string text_;
};

/// A family's part of a kernel's source.
struct Algorithm {
  std::string header;        ///< the template that holds it
  std::string entry;         ///< the function that the entry point calls
  std::string parameters{};  ///< the type of its first argument
  int parameter_bytes = 0;
  std::string layout = "common/mma_layout.cuh";  ///< the template with its fragments' trait
  bool stages_tile = false;  ///< it has shared memory for templates/common/staged_tile.cuh
  Constants constants{};     ///< beside the settings
  std::map<std::string, std::string> generated_headers{};
};

/// One kernel, as its family has configured it.
struct KernelConfig : KernelSpec, Geometry {
  std::vector<Setting> table;
  Algorithm algorithm;
  std::shared_ptr<const Launcher> launcher;

  [[nodiscard]] std::vector<KernelSetting> settings() const { return settings_of(role(), table); }
};

/// The kernels that a plan needs, in the order that they run. Refuses, by name, what the
/// architecture lacks and an override that is unknown or does not fit.
std::vector<KernelConfig> configure(const Analysis& analysis, const Shape& shape,
                                    const PlanOptions& options, const Architecture& architecture);

/// Shapes that between them reach every default configuration of any variant.
std::vector<Shape> representative_shapes();

}  // namespace flashjit::detail
