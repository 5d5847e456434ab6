#include "runtime/cuda/attention/persistent_kernel.hpp"

#include <algorithm>
#include <numeric>
#include <string>

#include "generator/analysis/documents.hpp"
#include "runtime/cuda/attention/layout.hpp"

namespace flashjit::detail {
namespace {

constexpr int kWarpThreads = 32;
constexpr int kWavesInLastGroup = 2;

/// The order of the slots sorts only each document's items, so long ones come late. A larger group
/// has more work to fill in round them, but in the backward pass also more of dQ to clear first.
int waves_in_last_group(const Analysis& analysis, const KernelConfig& config) {
  return kWavesInLastGroup * (!follows_documents(analysis) ? 1 : config.keys_outer() ? 2 : 3);
}

}  // namespace

PersistentKernel::PersistentKernel(std::shared_ptr<Gpu> gpu, const Module& module,
                                   const Analysis& analysis, const KernelConfig& config,
                                   int sm_margin)
    : gpu_(std::move(gpu)),
      config_(config),
      packed_(analysis.variant.layout() == Layout::thd),
      last_waves_(waves_in_last_group(analysis, config)),
      max_blocks_((gpu_->num_multiprocessors() - sm_margin) * config.blocks_per_multiprocessor),
      l2_bytes_(gpu_->l2_bytes()),
      attention_(module.kernel(std::string(name_of(config.role())).c_str(), config.threads,
                               config.shared_bytes)) {
  attention_.starts_early = true;  // it waits for the previous kernel itself
}

int PersistentKernel::packed_heads(const fj::Problem& problem) const {
  if (config_.stacked_heads > 1) return std::gcd(group_size(problem), config_.stacked_heads);
  // The heads of a tile share its steps, so they must share the mask and the list.
  if (!config_.packs_heads() || !config_.heads_share_steps) return 1;
  const int group =
      std::gcd(group_size(problem), problem.heads / std::max(problem.lists.groups, 1));
  int heads = std::min(group, config_.gathers_queries ? fj::kHeadsOfQuery : config_.tile_queries);
  while (group % heads != 0) --heads;
  return heads;
}

int PersistentKernel::tile_queries(ItemShape item) const {
  if (config_.block_size.q == 1) return 1;
  return config_.tile_queries / (config_.attends() ? item.heads : 1);
}

int PersistentKernel::q_slots(const fj::Problem& problem, ItemShape item) const {
  return count_slots(problem.q, tile_queries(item), problem.batch);
}

int PersistentKernel::kv_slots(const fj::Problem& problem) const {
  return count_slots(problem.kv, config_.tile_keys, problem.batch);
}

std::int64_t PersistentKernel::num_batch_heads(const fj::Problem& problem, ItemShape item) const {
  return std::int64_t{packed_ ? 1 : problem.batch} * (problem.heads / item.heads);
}

std::int64_t PersistentKernel::num_items(const fj::Problem& problem, ItemShape item) const {
  const int slots = config_.keys_outer() ? kv_slots(problem) : q_slots(problem, item);
  return checked_count(static_cast<double>(num_batch_heads(problem, item)) * slots, "tiles");
}

int PersistentKernel::swizzle_size(const fj::Problem& problem, ItemShape item) const {
  // Items of equal length need no sorting, and are best kept together by what they read, unless
  // they wait on one another.
  if (!config_.masked && !packed_ && !config_.ordered_dq()) return 1;
  const fj::Side& walked = config_.keys_outer() ? problem.q : problem.kv;
  const int rows = packed_ ? walked.rows / std::max(problem.batch, 1) : walked.rows;
  const int row_bytes =
      (config_.types.key == fp32 ? 4 : 2) * (config_.head_dim + config_.value_dim) +
      (config_.fused ? 4 * config_.head_dim : 0);
  // Packed items differ so much in length that they are soon at different heads.
  const int heads_at_once =
      config_.interleaves_heads() || config_.gathers_queries || packed_ ? item.heads : 1;
  const std::int64_t head_bytes = std::int64_t{std::max(rows, 1)} * row_bytes * heads_at_once;
  // L2 is two halves, and each keeps its own copy of what all multiprocessors read. Ordered items
  // want more heads, so that fewer of them wait on one another.
  const std::int64_t usual = config_.ordered_dq() ? l2_bytes_ * 2 / 5 : l2_bytes_ / 4;
  const std::int64_t budget =
      config_.section_megabytes != 0 ? std::int64_t{config_.section_megabytes} << 20 : usual;
  // Lists read all over a head at once, so only whole heads count.
  const std::int64_t slack = config_.has_lists() ? 0 : head_bytes / 2;
  const std::int64_t resident = std::max<std::int64_t>((budget + slack) / head_bytes, 1);
  const int sharing = config_.keys_outer() ? 1 : problem.heads / problem.kv_heads / item.heads;
  return static_cast<int>(std::min<std::int64_t>(resident * sharing, kMaxCount));
}

int PersistentKernel::heads_per_draw(const fj::Problem& problem, ItemShape item, int items) const {
  // Drawing an item and finding its sequence takes longer than a step. Longer items hide that.
  constexpr int kLeastDrawsPerBlock = 8;
  const int keys = problem.kv.rows / (packed_ ? std::max(problem.batch, 1) : 1);
  const int most = keys <= config_.tile_keys ? 8 : packed_ && keys <= 4 * config_.tile_keys ? 2 : 1;
  if (!config_.draws_heads) return 1;
  int heads = std::clamp(items / max_blocks_ / kLeastDrawsPerBlock, 1, most);
  while (problem.heads / item.heads % heads != 0) --heads;
  return heads;
}

fj::Walk PersistentKernel::walk(const fj::Problem& problem, ItemShape item, void* scratch,
                                std::optional<HeadRange> only) const {
  fj::Walk walk{problem, {}, {}, {}, {}, gpu_->faults(), {}, {}, {}};
  fj::WorkOrder& order = walk.order;
  order.num_items = static_cast<int>(num_items(problem, item));
  if (order.num_items == 0) return walk;
  order.heads_per_draw = heads_per_draw(problem, item, order.num_items);
  order.num_items /= order.heads_per_draw;
  order.num_batch_heads = static_cast<int>(num_batch_heads(problem, item)) / order.heads_per_draw;
  if (only) {
    order.num_items = order.num_items / order.num_batch_heads * (only->count / item.heads);
    order.num_batch_heads = only->count / item.heads;
    order.first_batch_head = only->first / item.heads;
  }
  if (order.num_items > max_blocks_ || config_.ordered_dq()) {
    order.counter = static_cast<fj::u64*>(scratch);
  }
  const int group =
      std::clamp(swizzle_size(problem, item) / order.heads_per_draw, 1, order.num_batch_heads);
  int last_group = group;
  if (config_.masked || packed_) {
    // Its longest items must start early enough for the others to fill in round them.
    const int head_items = order.num_items / order.num_batch_heads;
    const int enough = (last_waves_ * max_blocks_ + head_items / 2) / head_items;
    // Sorting delays each block's start, and only the backward's items are long enough to repay it.
    order.sorts_sequences = packed_ && config_.masked && config_.keys_outer() &&
                            order.num_items > kWavesInLastGroup * max_blocks_ &&
                            head_items <= fj::kMaxSortedSlots &&
                            problem.batch + fj::kPaddingSequences <= kWarpThreads;
    // Sorted items read all sequences at once, so then the swizzle group is no larger than it must
    // be.
    last_group = std::clamp(enough, order.sorts_sequences ? 1 : group, order.num_batch_heads);
  }
  order.first_swizzle_size = fj::Divisor((order.num_batch_heads - last_group) % group);
  order.swizzle_size = fj::Divisor(group);
  order.last_swizzle_size = fj::Divisor(last_group);
  order.runs_per_entry = fj::Divisor(problem.heads / item.heads);
  order.runs_per_kv_head = fj::Divisor(problem.heads / problem.kv_heads / item.heads);
  order.heads_per_item = item.heads;
  order.q_slots = fj::Divisor(q_slots(problem, item));
  order.kv_slots = fj::Divisor(kv_slots(problem));
  return walk;
}

void PersistentKernel::start_max_scores(const fj::Problem& problem, const fj::Rows& max_score,
                                        Stream stream) const {
  if (max_score.data != nullptr)
    gpu_->fill(max_score.data, 0xff, fp32_bytes(q_extents(problem, 1)), stream);
}

void PersistentKernel::enqueue(const void* parameters, const fj::Walk& walk,
                               const Bindings& bindings, Stream stream) const {
  gpu_->start(attention_, std::min(walk.order.num_items, max_blocks_), stream, parameters,
              &bindings);
}

}  // namespace flashjit::detail
