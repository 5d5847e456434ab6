#include "runtime/cuda/attention/forward.hpp"

#include "generator/hopper/rules.hpp"
#include "runtime/cuda/attention/layout.hpp"

namespace flashjit::detail {

std::size_t ForwardPass::values_offset(const ForwardCall& call) const {
  const KernelConfig& config = kernel_.config();
  const std::size_t warps = config.tile_queries / fj::kOutBoxRows;
  const bool relays = kernel_.relays(kernel_.num_items(call.problem, {}));
  const std::size_t batons = relays ? warps * kernel_.max_blocks() : 0;
  return aligned(kernel_.scratch_bytes(call.problem)) +
         batons * fj::baton_bytes(round_up(config.value_dim, 16));
}

std::size_t ForwardPass::workspace_bytes(const ForwardCall& call) const {
  const RowExtents values = kernel_.kv_extents(call.problem, kernel_.config().value_dim);
  return values_offset(call) + (call.v_column_stride == 1 ? 0 : num_elements(values));
}

void ForwardPass::run(const ForwardCall& call, void* workspace, Stream stream,
                      const fj::IfLarge& only_if) const {
  const KernelConfig& config = kernel_.config();
  char* const base = static_cast<char*>(workspace);
  fj::ForwardParameters p{.q_map = {},
                          .k_map = {},
                          .v_map = {},
                          .out_map = {},
                          .only_if = only_if,
                          .walk = kernel_.walk(call.problem, {}, workspace),
                          .q = call.q,
                          .k = call.k,
                          .v = call.v,
                          .out = call.out,
                          .previous_out = call.previous_out,
                          .lse = call.lse,
                          .previous_lse = call.previous_lse,
                          .sinks = call.sinks,
                          .box_rows = config.tile_keys,
                          .batons = base + aligned(kernel_.scratch_bytes(call.problem))};
  if (call.problem.q.rows == 0 || p.walk.order.num_items == 0) return;
  p.walk.descales = call.descales;
  const Gpu::Scope scope(*gpu_);
  if (call.v_column_stride != 1) {
    // The copy engine could not cut such rows off at the end of a sequence.
    const RowExtents values = kernel_.kv_extents(call.problem, config.value_dim);
    p.v = contiguous_rows(base + values_offset(call), values, call.v.type);
    rows_.value().transpose_bytes({values, call.v, p.v, call.v_column_stride}, stream);
  }
  const bool no_keys = call.problem.kv.rows == 0;
  kernel_.map(p.q_map, p.q, false, config.head_dim, hopper::kGroupRows, workspace);
  kernel_.map(p.k_map, p.k, no_keys, config.head_dim, p.box_rows, workspace);
  kernel_.map(p.v_map, p.v, no_keys, config.value_dim, p.box_rows, workspace);
  if (config.staged_output != 0 && p.out.type != fj::FloatType::fp32) {
    kernel_.map(p.out_map, p.out, false, config.value_dim, fj::kOutBoxRows, workspace);
  }
  kernel_.launch(&p, p.walk, call.bindings, stream);
}

}  // namespace flashjit::detail
