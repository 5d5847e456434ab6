#include "runtime/cuda/attention/forward.hpp"

#include "runtime/cuda/attention/layout.hpp"

namespace flashjit::detail {

namespace {

constexpr MaskReaders kReaders{.queries = true, .keys = false};

}  // namespace

std::size_t ForwardPass::mask_bytes(const ForwardCall& call) const {
  return call.prepared_mask.data != nullptr ? 0 : mask_.workspace_bytes(call.problem, kReaders);
}

std::size_t ForwardPass::values_offset(const ForwardCall& call) const {
  return PersistentKernel::kCounterBytes + mask_bytes(call) +
         kernel_.config().launcher->forward_bytes(kernel_.num_items(call.problem, {}),
                                                  kernel_.max_blocks());
}

std::size_t ForwardPass::workspace_bytes(const ForwardCall& call) const {
  const RowExtents values = kernel_.kv_extents(call.problem, kernel_.config().value_dim);
  return values_offset(call) + (call.v_column_stride == 1 ? 0 : num_elements(values));
}

void ForwardPass::run(const ForwardCall& call, void* workspace, Stream stream,
                      const fj::IfLarge& only_if) const {
  char* const base = static_cast<char*>(workspace);
  fj::ForwardParameters p{};
  p.only_if = only_if;
  p.walk = kernel_.walk(call.problem, {}, workspace);
  p.q = call.q, p.k = call.k, p.v = call.v, p.sinks = call.sinks;
  p.out = call.out, p.lse = call.lse;
  p.previous_out = call.previous_out, p.previous_lse = call.previous_lse;
  if (call.problem.q.rows == 0 || p.walk.order.num_items == 0) return;
  p.walk.descales = call.descales;
  const Gpu::Scope scope(*gpu_);
  if (call.v_column_stride != 1) {
    // TMA could not cut such rows off at the end of a sequence.
    const RowExtents values = kernel_.kv_extents(call.problem, kernel_.config().value_dim);
    p.v = contiguous_rows(base + values_offset(call), values, call.v.type);
    rows_.value().transpose_bytes({values, call.v, p.v, call.v_column_stride}, stream);
  }
  char* const table = base + PersistentKernel::kCounterBytes;
  const std::size_t table_bytes = mask_bytes(call);
  p.walk.mask =
      call.prepared_mask.data != nullptr
          ? mask_.prepared(call.problem, call.prepared_mask)
          : mask_.prepare(call.problem, call.bindings, {table, table_bytes}, kReaders, stream);
  kernel_.launch(p, call.bindings, workspace, table + table_bytes, stream);
}

}  // namespace flashjit::detail
