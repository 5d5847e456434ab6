#include "runtime/cuda/attention/decode.hpp"

#include <algorithm>

#include "generator/expr/node.hpp"
#include "runtime/cuda/attention/layout.hpp"
#include "templates/common/index_rules.cuh"

namespace flashjit::detail {
namespace {

/// Beyond this many items for each block, a last wave that is not full hardly counts.
constexpr int kItemsPerBlock = 4;
constexpr int kLeastTilesInSplit = 4;
constexpr int kInvariantSplits = 8;
constexpr int kMostCheckingBlocks = 4096;

/// Each item costs about a microsecond, so: the fewest that keep enough blocks busy to use all of
/// the memory's bandwidth, or else the most that are worth having.
int choose_splits(std::int64_t all_items, int tiles, int blocks) {
  constexpr double kEnough = 0.85;
  const auto items =
      static_cast<int>(std::clamp<std::int64_t>(all_items, 1, kItemsPerBlock * blocks));
  const int most = std::min(kItemsPerBlock * blocks / items, tiles / kLeastTilesInSplit);
  int splits = std::max(std::min(blocks / items, most), 1);
  const auto busy_share = [&] {
    const int waves = (items * splits + blocks - 1) / blocks;
    return 1.0 * items * splits / (waves * blocks);
  };
  while (splits < most && busy_share() < kEnough) ++splits;
  return splits;
}

}  // namespace

DecodePass::DecodePass(std::shared_ptr<Gpu> gpu, PersistentKernel kernel, RowKernels rows,
                       const Module& append, const Analysis& analysis, bool batch_invariant)
    : gpu_(std::move(gpu)),
      kernel_(std::move(kernel)),
      rows_(std::move(rows)),
      append_(
          append.kernel("append_rows", fj::kRowThreads, fj::kRowThreads * sizeof(fj::AppendRun))),
      mask_reads_head_(depends_on(analysis.variant.mask(), Variable::head)),
      batch_invariant_(batch_invariant) {}

int DecodePass::fixed_splits(const DecodeCall& call) const {
  return call.num_splits == 0 && batch_invariant_ ? kInvariantSplits : call.num_splits;
}

ItemShape DecodePass::item_shape(const DecodeCall& call) const {
  const KernelConfig& config = kernel_.config();
  const int group = group_size(call.problem);
  // The heads of a tile share its steps, so they must share the mask.
  ItemShape item{.heads = mask_reads_head_ ? 1 : std::min(group, config.tile_queries)};
  while (group % item.heads != 0) --item.heads;

  // Packed requests have spare slots, which cost nothing and so must not count.
  const int spare = call.problem.q.cu_seqlens == nullptr ? 0 : fj::kPaddingSequences;
  const std::int64_t items =
      kernel_.num_batch_heads(call.problem, item) * (kernel_.q_slots(call.problem, item) - spare);
  item.splits =
      fixed_splits(call) != 0
          ? fixed_splits(call)
          : choose_splits(items, call.cache.capacity / config.tile_keys, kernel_.max_blocks());
  return item;
}

std::size_t DecodePass::parts_offset(const DecodeCall& call) const {
  const RowExtents queries = kernel_.q_extents(call.problem, kernel_.config().head_dim);
  const std::size_t rotated =
      call.rotary.cos == nullptr
          ? 0
          : std::max<std::size_t>(size_of(kernel_.config().types.query), 2) * num_elements(queries);
  return PersistentKernel::kCounterBytes + aligned(rotated);
}

std::size_t DecodePass::workspace_bytes(const DecodeCall& call) const {
  const KernelConfig& config = kernel_.config();
  const std::size_t rows = num_elements(kernel_.q_extents(call.problem, 1));
  const std::size_t blocks = kernel_.max_blocks();
  const std::size_t splits = fixed_splits(call);
  // A smaller call may choose more splits, so the automatic ones are counted by their bounds.
  const std::size_t part_rows =
      splits != 0 ? (splits > 1 ? splits * rows : 0)
                  : kItemsPerBlock * blocks * std::min<std::size_t>(rows, config.tile_queries);
  return parts_offset(call) + part_rows * (config.value_dim + 2) * sizeof(float);
}

void DecodePass::append(const DecodeCall& call, const fj::Rows& rotated_q, Stream stream) const {
  const fj::Problem& problem = call.problem;
  if (problem.batch == 0) return;
  const int head_dim = kernel_.config().head_dim;
  const int value_dim = kernel_.config().values_in_keys ? 0 : kernel_.config().value_dim;
  const int entries = problem.q.cu_seqlens != nullptr ? 1 : problem.batch;
  int blocks = 0;
  const auto part = [&](bool wanted, RowExtents extents, const fj::Rows& source,
                        const fj::Rows& target, const fj::Descale& descale) {
    const fj::AppendPart result{extents, source, target, descale, blocks};
    if (wanted) blocks += row_blocks(extents);
    return result;
  };
  const int fresh = call.cache.fresh.rows;
  const fj::AppendCall parameters{
      part(call.k_new.data != nullptr, {entries, fresh, problem.kv_heads, head_dim}, call.k_new,
           call.k, call.descales.k),
      part(call.v_new.data != nullptr, {entries, fresh, problem.kv_heads, value_dim}, call.v_new,
           call.v, call.descales.v),
      part(call.rotary.cos != nullptr, {entries, problem.q.rows, problem.heads, head_dim}, call.q,
           rotated_q, {}),
      blocks,
      call.cache,
      problem.q,
      problem.batch,
      call.rotary,
      gpu_->faults()};
  if (blocks == 0) return;
  const fj::i64 side =
      (fj::count_runs(call.cache, problem.batch) - 1 + fj::kRowThreads) / fj::kRowThreads;
  blocks += static_cast<int>(std::min<fj::i64>(side * side, kMostCheckingBlocks));
  gpu_->start(append_, blocks, stream, &parameters);
}

void DecodePass::run(const DecodeCall& call, void* workspace, Stream stream) const {
  const Gpu::Scope scope(*gpu_);
  const KernelConfig& config = kernel_.config();
  const fj::Problem& problem = call.problem;
  const ItemShape item = item_shape(call);
  char* const base = static_cast<char*>(workspace);
  fj::ForwardParameters p{};
  p.walk = kernel_.walk(problem, item, workspace);
  p.q = call.q, p.k = call.k, p.v = call.v, p.sinks = call.sinks;
  p.out = call.out, p.lse = call.lse;
  p.walk.descales = call.descales;
  p.walk.cache = call.cache;
  if (call.rotary.cos != nullptr) {
    p.q = contiguous_rows(base + PersistentKernel::kCounterBytes,
                          kernel_.q_extents(problem, config.head_dim), call.q.type);
  }
  kernel_.start_max_scores(call.problem, p.max_score = call.max_score, stream);
  append(call, p.q, stream);
  if (problem.q.rows == 0 || p.walk.order.num_items == 0) return;

  const RowExtents out = kernel_.q_extents(problem, config.value_dim);
  if (item.splits > 1) {
    const RowExtents parts{out.batch * item.splits, out.rows, out.heads, out.width};
    char* const first = base + parts_offset(call);
    p.out = contiguous_rows(first, parts, fj::FloatType::fp32);
    const RowExtents numbers{parts.batch, parts.rows, parts.heads, 1};
    char* const lse = first + fp32_bytes(parts);
    p.lse = {contiguous_rows(lse, numbers, fj::FloatType::fp32),
             contiguous_rows(lse + fp32_bytes(numbers), numbers, fj::FloatType::fp32)};
    p.sinks = {};
  }
  kernel_.launch(p, call.bindings, workspace, nullptr, stream);
  if (item.splits > 1)
    rows_.join_splits({out, item.splits, p.out, call.out, p.lse, call.lse, call.sinks}, stream);
}

}  // namespace flashjit::detail
