#include "runtime/cuda/attention/backward.hpp"

#include <algorithm>

#include "generator/hopper/rules.hpp"
#include "runtime/cuda/attention/layout.hpp"

namespace flashjit::detail {
namespace {

/// Under a causal mask the longest item is twice the mean, so fewer leave multiprocessors idle.
constexpr int kItemsPerBlock = 3;

bool is_fp32(const fj::Rows& tensor) { return tensor.type == fj::FloatType::fp32; }

}  // namespace

BackwardPass::BackwardPass(std::shared_ptr<Gpu> gpu, PersistentKernel keys,
                           std::optional<PersistentKernel> dq, RowKernels rows,
                           const Analysis& analysis, const Shape& shape, bool deterministic)
    : gpu_(std::move(gpu)),
      keys_(std::move(keys)),
      dq_(std::move(dq)),
      rows_(std::move(rows)),
      gradient_inputs_(analysis.gradient_inputs),
      packed_(analysis.variant.layout() == Layout::thd) {
  const std::int64_t tiles = shape.seq_k / keys_.config().tile_keys + 1;
  const std::int64_t items = (packed_ ? 1 : shape.batch) * shape.kv_heads * tiles;
  splits_heads_ = !deterministic && shape.heads > shape.kv_heads &&
                  items < std::int64_t{kItemsPerBlock} * keys_.max_blocks();
}

BackwardPass::Regions BackwardPass::regions(const BackwardCall& call) const {
  const fj::Problem& problem = call.problem;
  const KernelConfig& config = keys_.config();
  Regions r;
  const auto take = [&](std::size_t bytes) {
    const std::size_t start = r.end;
    r.end += aligned(bytes);
    return start;
  };
  take(std::max(keys_.scratch_bytes(problem), dq_ ? dq_->scratch_bytes(problem) : 0));
  if (call.delta.data == nullptr) r.delta = take(fp32_bytes(keys_.q_extents(problem, 1)));
  r.cleared = r.end;
  if (config.fused && !is_fp32(call.dq)) {
    r.dq = take(fp32_bytes(keys_.q_extents(problem, config.head_dim)));
  }
  if (splits_heads_) {
    if (!is_fp32(call.dk)) r.dk = take(fp32_bytes(keys_.kv_extents(problem, config.head_dim)));
    if (!is_fp32(call.dv)) r.dv = take(fp32_bytes(keys_.kv_extents(problem, config.value_dim)));
  }
  if (config.ordered_dq()) {
    r.turns = take(sizeof(int) * (packed_ ? 1 : problem.batch) * problem.heads *
                   keys_.q_slots(problem) * config.resources.dq_turns);
  }
  for (const int input : gradient_inputs_) {
    if (!config.exact_sums()) break;
    r.limbs[input] = take(sizeof(fj::u64) * fj::kLimbs * call.dinputs[input].num_elements);
  }
  return r;
}

std::size_t BackwardPass::workspace_bytes(const BackwardCall& call) const {
  return regions(call).end;
}

int BackwardPass::heads_per_item(const fj::Problem& problem) const {
  const int group = group_size(problem);
  if (!splits_heads_) return group;
  const std::int64_t enough = std::int64_t{kItemsPerBlock} * keys_.max_blocks();
  int heads = group;
  while (heads > 1 && (group % heads != 0 || keys_.num_items(problem, {heads}) < enough)) --heads;
  return heads;
}

fj::Rows BackwardPass::begin_sum(const fj::Rows& gradient, const RowExtents& extents, bool add,
                                 char* region, Stream stream) const {
  if (!is_fp32(gradient)) return contiguous_rows(region, extents, fj::FloatType::fp32);
  if (!add) rows_.move({extents, {}, gradient, false}, stream);
  return gradient;
}

void BackwardPass::launch(const PersistentKernel& kernel, fj::BackwardParameters& p,
                          const BackwardCall& call, int heads_per_item, void* workspace,
                          Stream stream) const {
  const KernelConfig& c = kernel.config();
  p.walk = kernel.walk(call.problem, {heads_per_item}, workspace);
  if (p.walk.order.num_items == 0) return;
  const bool no_q = call.problem.q.rows == 0;
  const bool no_kv = call.problem.kv.rows == 0;
  const int q_box = c.keys_outer() ? c.tile_queries : hopper::kGroupRows;
  kernel.map(p.q_map, p.q, no_q, c.head_dim, q_box, workspace);
  kernel.map(p.dout_map, p.dout, no_q, c.value_dim, q_box, workspace);
  kernel.map(p.k_map, p.k, no_kv, c.head_dim, c.tile_keys, workspace);
  kernel.map(p.v_map, p.v, no_kv, c.value_dim, c.tile_keys, workspace);
  if (c.fused) kernel.map(p.dq_map, p.dq, no_q, c.head_dim, hopper::kGroupRows, workspace);
  kernel.launch(&p, p.walk, call.bindings, stream);
}

void BackwardPass::run(const BackwardCall& call, void* workspace, Stream stream) const {
  const Gpu::Scope scope(*gpu_);
  const fj::Problem& problem = call.problem;
  const KernelConfig& config = keys_.config();
  const Regions r = regions(call);
  char* const base = static_cast<char*>(workspace);
  const RowExtents dq_extents = keys_.q_extents(problem, config.head_dim);
  const RowExtents dk_extents = keys_.kv_extents(problem, config.head_dim);
  const RowExtents dv_extents = keys_.kv_extents(problem, config.value_dim);

  fj::BackwardParameters p{};
  p.q = call.q, p.k = call.k, p.v = call.v, p.dout = call.dout, p.lse = call.lse;
  p.delta = call.delta, p.dq = call.dq, p.dk = call.dk, p.dv = call.dv;
  p.add_dq = call.accumulate.dq, p.add_dkv = call.accumulate.dkv;
  p.dq_turns = reinterpret_cast<int*>(base + r.turns);

  RowExtents summed = keys_.q_extents(problem, config.value_dim);
  if (r.delta != 0) {
    p.delta = contiguous_rows(base + r.delta, keys_.q_extents(problem, 1), fj::FloatType::fp32);
  } else {
    summed.rows = 0;
  }
  rows_.prepare_backward({{summed, call.out, call.dout, call.dlse, p.delta},
                          base + r.cleared,
                          static_cast<fj::i64>(r.end - r.cleared)},
                         stream);
  for (const int input : gradient_inputs_) {
    const GradientView& gradient = call.dinputs[input];
    p.dinputs[input] = {gradient.data, reinterpret_cast<fj::u64*>(base + r.limbs[input])};
    if (!call.accumulate.inputs)
      gpu_->clear(gradient.data, sizeof(float) * gradient.num_elements, stream);
  }
  if (config.fused) p.dq = begin_sum(call.dq, dq_extents, p.add_dq, base + r.dq, stream);
  const int heads = heads_per_item(problem);
  if (heads < group_size(problem)) {
    p.dk = begin_sum(call.dk, dk_extents, p.add_dkv, base + r.dk, stream);
    p.dv = begin_sum(call.dv, dv_extents, p.add_dkv, base + r.dv, stream);
    p.add_dkv = true;
  }

  launch(keys_, p, call, heads, workspace, stream);
  if (dq_) launch(*dq_, p, call, 1, workspace, stream);
  if (call.dsinks.data != nullptr) {
    rows_.sum_sink_gradient(
        {problem, p.lse, p.delta, call.sinks, call.dsinks, call.accumulate.inputs}, stream);
  }

  fj::MoveCalls roundings{};
  for (const MoveCall& move :
       {MoveCall{dq_extents, p.dq, call.dq, false}, MoveCall{dk_extents, p.dk, call.dk, false},
        MoveCall{dv_extents, p.dv, call.dv, false}}) {
    if (move.source.type != move.target.type) roundings.at[roundings.count++] = move;
  }
  rows_.move_all(roundings, stream);
  for (const int input : gradient_inputs_) {
    if (config.exact_sums())
      rows_.add_limb_sums({p.dinputs[input], call.dinputs[input].num_elements}, stream);
  }
}

}  // namespace flashjit::detail
