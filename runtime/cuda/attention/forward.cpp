#include "runtime/cuda/attention/forward.hpp"

#include "runtime/cuda/attention/layout.hpp"

namespace flashjit::detail {

namespace {

constexpr MaskReaders kReaders{.queries = true, .keys = false};

}  // namespace

std::size_t ForwardPass::values_offset(const ForwardCall& call) const {
  if (gathering_)
    return PersistentKernel::kCounterBytes + QueryGathering::workspace_bytes(kernel_, call.problem);
  return PersistentKernel::kCounterBytes + kernel_.handoff_bytes(call.problem);
}

std::size_t ForwardPass::bytes_without_mask(const ForwardCall& call) const {
  const RowExtents values = kernel_.kv_extents(call.problem, kernel_.config().value_dim);
  return values_offset(call) + (call.v_column_stride == 1 ? 0 : aligned(num_elements(values)));
}

std::size_t ForwardPass::workspace_bytes(const ForwardCall& call) const {
  return aligned(bytes_without_mask(call)) + mask_.bytes_for(call, kReaders);
}

void ForwardPass::run(const ForwardCall& call, void* workspace, Stream stream) const {
  char* const own = static_cast<char*>(workspace) + aligned(bytes_without_mask(call));
  run(call, mask_.table_for(call, own, kReaders, stream), {}, workspace, stream);
}

void ForwardPass::run(const ForwardCall& call, const fj::MaskTable& table,
                      const fj::IfLarge& only_if, void* workspace, Stream stream) const {
  char* const base = static_cast<char*>(workspace);
  fj::ForwardParameters p{};
  p.only_if = only_if;
  p.walk = kernel_.walk(call.problem, {kernel_.packed_heads(call.problem)}, workspace);
  p.q = call.q, p.k = call.k, p.v = call.v, p.sinks = call.sinks;
  p.out = call.out, p.lse = call.lse;
  p.previous_out = call.previous_out, p.previous_lse = call.previous_lse;
  if (call.problem.q.rows == 0 || p.walk.order.num_items == 0) return;
  p.walk.descales = call.descales;
  const Gpu::Scope scope(*gpu_);
  kernel_.start_max_scores(call.problem, p.max_score = call.max_score, stream);
  if (call.v_column_stride != 1) {
    // TMA could not cut such rows off at the end of a sequence.
    const RowExtents values = kernel_.kv_extents(call.problem, kernel_.config().value_dim);
    p.v = contiguous_rows(base + values_offset(call), values, call.v.type);
    rows_.value().transpose_bytes({values, call.v, p.v, call.v_column_stride}, stream);
  }
  p.walk.mask = table;
  char* const own = base + PersistentKernel::kCounterBytes;
  if (gathering_) return gathering_->run(kernel_, p, call.bindings, workspace, own, stream);
  kernel_.launch(p, call.bindings, workspace, own, stream);
}

}  // namespace flashjit::detail
