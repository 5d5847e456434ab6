#pragma once

#include <cstddef>
#include <functional>
#include <memory>
#include <optional>

#include "generator/config.hpp"
#include "generator/launcher.hpp"
#include "runtime/backend/call.hpp"
#include "runtime/cuda/gpu.hpp"

namespace flashjit::detail {

/// What a work item spans, besides its slot.
struct ItemShape {
  int heads = 1;
};

/// Some of a call's (batch, head)s, counted by query heads.
struct HeadRange {
  int first, count;
};

/// One loaded attention kernel, with the order of its work.
class PersistentKernel {
 public:
  static constexpr std::size_t kCounterBytes = 256;

  PersistentKernel(std::shared_ptr<Gpu> gpu, const Module& module, const Analysis& analysis,
                   const KernelConfig& config, int sm_margin);

  [[nodiscard]] const KernelConfig& config() const { return config_; }
  [[nodiscard]] int max_blocks() const { return max_blocks_; }
  /// As if there were no margin. What orders a sum goes by this, so that a margin changes no bit.
  [[nodiscard]] int card_blocks() const {
    return gpu_->num_multiprocessors() * config_.blocks_per_multiprocessor;
  }
  [[nodiscard]] RowExtents q_extents(const fj::Problem& problem, int width) const {
    return {packed_ ? 1 : problem.batch, problem.q.rows, problem.heads, width};
  }
  [[nodiscard]] RowExtents kv_extents(const fj::Problem& problem, int width) const {
    return {packed_ ? 1 : problem.batch, problem.kv.rows, problem.kv_heads, width};
  }
  [[nodiscard]] int tile_queries(ItemShape item) const;
  /// How many heads have their rows in one tile, if the kernel packs them; else 1.
  [[nodiscard]] int packed_heads(const fj::Problem& problem) const;
  [[nodiscard]] int q_slots(const fj::Problem& problem, ItemShape item = {}) const;
  [[nodiscard]] std::int64_t num_batch_heads(const fj::Problem& problem, ItemShape item = {}) const;
  [[nodiscard]] std::int64_t num_items(const fj::Problem& problem, ItemShape item) const;

  [[nodiscard]] std::size_t handoff_bytes(const fj::Problem& problem) const {
    const ItemShape item{packed_heads(problem)};
    return config_.launcher->handoff_bytes(num_items(problem, item), max_blocks_);
  }

  /// `scratch` has kCounterBytes.
  [[nodiscard]] fj::Walk walk(const fj::Problem& problem, ItemShape item, void* scratch,
                              std::optional<HeadRange> only = {}) const;

  /// Prepares a contiguous tensor for templates/common/max_score.cuh, if it is given.
  void start_max_scores(const fj::Problem& problem, const fj::Rows& max_score, Stream stream) const;

  /// `handoffs` and `dq_part` are the family's parts of the workspace; see Launch.
  template <class Parameters>
  void launch(const Parameters& p, const Bindings& bindings, void* workspace, char* handoffs,
              Stream stream, char* dq_part = nullptr) const {
    if (p.walk.order.num_items == 0) return;
    const auto encode = [&](void* map, const TensorMapSpec& spec) { gpu_->encode(map, spec); };
    const auto run = [&](const void* whole) { enqueue(whole, p.walk, bindings, stream); };
    // By reference, so that nothing is allocated.
    config_.launcher->start(
        p, {max_blocks_, workspace, handoffs, dq_part, std::cref(encode), std::cref(run)});
  }

 private:
  void enqueue(const void* parameters, const fj::Walk& walk, const Bindings& bindings,
               Stream stream) const;
  [[nodiscard]] int kv_slots(const fj::Problem& problem) const;
  [[nodiscard]] int heads_per_draw(const fj::Problem& problem, ItemShape item, int items) const;
  [[nodiscard]] int swizzle_size(const fj::Problem& problem, ItemShape item) const;

  std::shared_ptr<Gpu> gpu_;
  KernelConfig config_;
  bool packed_;
  int last_waves_;  ///< that the last swizzle group should fill
  int max_blocks_;
  std::int64_t l2_bytes_;
  Kernel attention_;
};

}  // namespace flashjit::detail
