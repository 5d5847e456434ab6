#include "runtime/cuda/attention/backward.hpp"

#include <algorithm>

#include "runtime/cuda/attention/layout.hpp"
#include "runtime/cuda/attention/stored_ds.hpp"

namespace flashjit::detail {
namespace {

/// Under a causal mask the longest item is twice the mean, so fewer leave multiprocessors idle.
constexpr int kItemsPerBlock = 2;
/// Bounds the workspace for the parts of dK and dV.
constexpr int kMostItemsPerBlock = 8;

bool is_fp32(const fj::Rows& tensor) { return tensor.type == fj::FloatType::fp32; }

}  // namespace

BackwardPass::BackwardPass(std::shared_ptr<Gpu> gpu, PersistentKernel keys,
                           std::optional<PersistentKernel> dq,
                           std::optional<PersistentKernel> from_ds, MaskKernels mask,
                           ListInverter inverter, RowKernels rows,
                           std::optional<ForwardPass> forward, const Analysis& analysis,
                           const Shape& shape)
    : gpu_(std::move(gpu)),
      keys_(std::move(keys)),
      dq_(std::move(dq)),
      from_ds_(std::move(from_ds)),
      mask_(std::move(mask)),
      inverter_(std::move(inverter)),
      rows_(std::move(rows)),
      forward_(std::move(forward)),
      dinputs_(analysis, keys_.config().exact_sums()) {
  const bool packed = analysis.variant.layout() == Layout::thd;
  const std::int64_t tiles = shape.seq_k / keys_.config().tile_keys + 1;
  const std::int64_t items = (packed ? 1 : shape.batch) * shape.kv_heads * tiles;
  splits_heads_ = !keys_.config().shares_key_sums && shape.heads > shape.kv_heads &&
                  items < std::int64_t{kItemsPerBlock} * keys_.card_blocks();
}

bool BackwardPass::finds_residuals(const BackwardCall& call) const {
  return forward_ && call.can_find_residuals();
}

MaskReaders BackwardPass::mask_readers(const BackwardCall& call) const {
  return {.queries = dq_ || finds_residuals(call), .keys = true};
}

bool BackwardPass::adds_key_gradients() const {
  return keys_.config().shares_key_sums || keys_.config().values_in_keys;
}

bool BackwardPass::sums_keys_exactly() const {
  return keys_.config().gathers_keys() && keys_.config().exact_sums();
}

std::size_t BackwardPass::key_sums_bytes(const fj::Problem& problem, int width) const {
  const std::size_t keys = num_elements(keys_.kv_extents(problem, 1));
  // A smaller call may have more parts, so they are counted by their bound.
  const std::size_t parts =
      std::min(keys * group_size(problem),
               std::size_t{kMostItemsPerBlock} * keys_.card_blocks() * keys_.config().tile_keys);
  const std::size_t rows = std::max(adds_key_gradients() ? keys : 0, splits_heads_ ? parts : 0);
  return rows * width *
         (sizeof(float) + (sums_keys_exactly() ? fj::kFixedPointWords * sizeof(fj::u64) : 0));
}

BackwardPass::Regions BackwardPass::regions(const BackwardCall& call) const {
  const fj::Problem& problem = call.problem;
  const KernelConfig& config = keys_.config();
  const std::size_t batch_heads = keys_.num_batch_heads(problem);
  Regions r;
  const auto take = [&](std::size_t bytes) {
    const std::size_t start = r.end;
    r.end += aligned(bytes);
    return start;
  };
  take(forward_ && finds_residuals(call) ? forward_->bytes_without_mask(call.finding({}))
                                         : PersistentKernel::kCounterBytes);
  r.mask = take(mask_.bytes_for(call, mask_readers(call)));
  r.inverse = take(inverter_.workspace_bytes(problem));
  if (finds_residuals(call)) {
    r.residuals = take(fp32_bytes(keys_.q_extents(problem, 1)));
    r.large_row = take(sizeof(fj::u32));
    r.discarded = take(sizeof(float) * config.value_dim);
  }
  if (call.delta.data == nullptr) r.delta = take(fp32_bytes(keys_.q_extents(problem, 1)));
  r.handoffs = take(std::max(keys_.handoff_bytes(problem), dq_ ? dq_->handoff_bytes(problem) : 0));
  if (from_ds_) {
    const StoredDs ds(keys_, problem, heads_per_item(problem));
    if (ds.is_used() || call.is_largest)
      r.ds = take(call.is_largest ? ds.most_bytes() : ds.bytes());
  }
  r.dk = take(key_sums_bytes(problem, config.head_dim));
  r.dv = take(key_sums_bytes(problem, config.values_in_keys ? 0 : config.value_dim));
  r.cleared = adds_key_gradients() ? r.dk : r.end;
  if (config.ordered_dq()) {
    r.semaphores = take(sizeof(int) * batch_heads * keys_.q_slots(problem) * config.dq_semaphores);
  }
  r.input_sums = take(dinputs_.sums_bytes(call));
  if (config.fused && !is_fp32(call.dq)) {
    r.own = take(config.launcher->dq_bytes(batch_heads));
    r.dq = take(fp32_bytes(keys_.q_extents(problem, config.head_dim)));
  }
  return r;
}

std::size_t BackwardPass::workspace_bytes(const BackwardCall& call) const {
  return regions(call).end;
}

int BackwardPass::heads_per_item(const fj::Problem& problem) const {
  if (keys_.config().shares_key_sums) return keys_.packed_heads(problem);
  const int group = group_size(problem);
  if (!splits_heads_) return group;
  const auto items = [&](int heads) { return keys_.num_items(problem, {heads}); };
  const std::int64_t blocks = keys_.card_blocks();
  const int together = keys_.packed_heads(problem);
  int chosen = group;
  for (int heads = group / 2; heads > 0 && items(chosen) < kItemsPerBlock * blocks; --heads) {
    if (group % heads == 0 && heads % together == 0 && items(heads) <= kMostItemsPerBlock * blocks)
      chosen = heads;
  }
  return chosen;
}

void BackwardPass::prepare(fj::PrepareCall job, const BackwardCall& call, const Regions& r,
                           char* base, fj::BackwardParameters& p, Stream stream) const {
  if (!forward_ || r.residuals == 0) return rows_.prepare_backward(job, stream);
  fj::LseRows& lse = p.lse;
  job.large_row = reinterpret_cast<fj::u32*>(base + r.large_row);
  job.large = fj::large_lse(call.q.type);
  job.residuals = lse.residual =
      contiguous_rows(base + r.residuals, keys_.q_extents(call.problem, 1), fj::FloatType::fp32);
  rows_.prepare_backward(job, stream);
  ForwardCall forward = call.finding(lse.residual);
  forward.out = {base + r.discarded, 0, 0, 0, fj::FloatType::fp32};
  forward_->run(forward, p.walk.mask, {job.deltas.extents, lse.rounded, job.large_row}, base,
                stream);
}

void BackwardPass::launch(fj::BackwardParameters& p, const Bindings& bindings, const Regions& r,
                          char* base, Stream stream) const {
  const fj::Walk whole = p.walk;
  const auto run = [&](const PersistentKernel& kernel, ItemShape item,
                       std::optional<HeadRange> only) {
    p.walk.order = kernel.walk(whole.problem, item, base, only).order;
    kernel.launch(p, bindings, base, base + r.handoffs, stream);
  };
  if (from_ds_ && r.ds != 0) {
    const StoredDs ds(keys_, whole.problem, whole.order.heads_per_item);
    p.ds = ds.rows(base + r.ds, p.q.type);
    ds.for_each_chunk([&](HeadRange heads) {
      run(keys_, {whole.order.heads_per_item}, heads);
      run(*from_ds_, {}, heads);
    });
    return;
  }
  keys_.launch(p, bindings, base, base + r.handoffs, stream, r.dq != 0 ? base + r.own : nullptr);
  if (!dq_) return;
  p.walk.inverse = {};
  run(*dq_, {}, {});
}

void BackwardPass::run(const BackwardCall& call, void* workspace, Stream stream) const {
  const Gpu::Scope scope(*gpu_);
  const fj::Problem& problem = call.problem;
  const KernelConfig& config = keys_.config();
  const Regions r = regions(call);
  char* const base = static_cast<char*>(workspace);
  const RowExtents dq_extents = keys_.q_extents(problem, config.head_dim);
  const int heads = heads_per_item(problem);
  const int parts = config.shares_key_sums ? 1 : group_size(problem) / heads;

  fj::BackwardParameters p{};
  p.walk = keys_.walk(problem, {heads}, workspace);
  p.q = call.q, p.k = call.k, p.v = call.v, p.dout = call.dout, p.lse = call.lse;
  p.delta = call.delta, p.dq = call.dq, p.dk = call.dk, p.dv = call.dv;
  p.add_dq = call.accumulate.dq, p.add_dkv = call.accumulate.dkv, p.dq_is_raw = call.raw_dq;
  p.dq_semaphores = reinterpret_cast<int*>(base + r.semaphores);

  fj::MaskTable table{};
  table.is_ignored = dinputs_.wants_all_tiles(call);
  if (!table.is_ignored) table = mask_.table_for(call, base + r.mask, mask_readers(call), stream);
  p.walk.mask = table;
  const bool inverts = inverter_.run(p.walk, base + r.inverse, stream);
  p.walk.inverse.heads = keys_.packed_heads(problem);
  const bool made_table = table.cells != nullptr && !mask_.is_prepared(call);

  RowExtents summed = keys_.q_extents(problem, config.value_dim);
  if (r.delta != 0) {
    p.delta = contiguous_rows(base + r.delta, keys_.q_extents(problem, 1), fj::FloatType::fp32);
  } else {
    summed.rows = 0;
  }
  fj::MoveCalls endings{};
  std::size_t zeros_end = r.end;
  if (r.dq != 0) {
    p.dq = contiguous_rows(base + r.dq, dq_extents, fj::FloatType::fp32);
    const DqSums sums = config.launcher->dq_sums(p.walk.order, keys_.max_blocks());
    p.dq_is_raw = sums.raw;
    if (const int batch_heads = p.walk.order.num_batch_heads;
        sums.cleared_batch_heads < batch_heads) {
      zeros_end = r.dq + fp32_bytes(dq_extents) / batch_heads * sums.cleared_batch_heads;
    }
    endings.at[endings.count++] = {
        .call = {dq_extents, p.dq, call.dq, false}, .is_raw_dq = sums.raw, .scale = problem.scale};
  }
  prepare({{summed, call.out, call.dout, call.dlse, p.delta, call.bare_lse()},
           base + r.cleared,
           static_cast<fj::i64>(zeros_end - r.cleared),
           inverts || made_table},
          call, r, base, p, stream);
  dinputs_.begin(*gpu_, call, base + r.input_sums, p.dinputs, stream);
  if (config.fused && r.dq == 0 && !p.add_dq) rows_.move({dq_extents, {}, p.dq, false}, stream);

  const auto sum_parts = [&](fj::Rows& gradient, std::size_t region, int width) {
    const RowExtents extents = keys_.kv_extents(problem, width);
    const fj::Rows source = contiguous_rows(base + region, extents, fj::FloatType::fp32);
    endings.at[endings.count++] = {{extents, source, gradient, call.accumulate.dkv}, parts};
    gradient = source;
  };
  const int first_key_ending = endings.count;
  if (parts > 1 || adds_key_gradients()) {
    sum_parts(p.dk, r.dk, config.head_dim);
    if (config.values_in_keys) {
      p.dv = p.dk;  // two additions to zero give the same bits in either order
    } else {
      sum_parts(p.dv, r.dv, config.value_dim);
    }
    p.add_dkv = adds_key_gradients();
  }

  launch(p, call.bindings, r, base, stream);
  if (call.dsinks.data != nullptr) {
    rows_.sum_sink_gradient(
        {problem, p.lse, p.delta, call.sinks, call.dsinks, call.accumulate.inputs}, stream);
  }

  for (int i = first_key_ending; sums_keys_exactly() && i < endings.count; ++i) {
    const MoveCall& ending = endings.at[i].call;
    const auto size = static_cast<fj::i64>(num_elements(ending.extents));
    auto* const sums = static_cast<float*>(ending.source.data);
    rows_.end_gradient(
        {{sums, reinterpret_cast<fj::u64*>(sums + size)}, size, nullptr, fj::FloatType::fp32},
        stream);
  }
  rows_.move_all(endings, stream);
  dinputs_.end(rows_, call, p.dinputs, stream);
}

}  // namespace flashjit::detail
