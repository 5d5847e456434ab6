// The attention kernels' checks of what they walk by: cu_seqlens, requests and pages.
#pragma once

#include "common/index_checks.cuh"
#include "common/parameters.cuh"
#include "common/step.cuh"

namespace fj {

// One whole warp of each block calls, once.
FJ_DEVICE void check_indices(const Walk& walk) {
  const Problem& problem = walk.problem;
  if (Config::kDecode) {
    check_requests(walk.faults, walk.cache, problem.q, problem.batch);
  } else if (Config::kPacked) {
    check_boundaries(walk.faults, FaultKind::query_boundary, problem.q, problem.batch);
    check_boundaries(walk.faults, FaultKind::key_boundary, problem.kv, problem.batch);
  }
}

// Of a packed call. The whole warp calls.
FJ_DEVICE bool has_wrong_boundary(const Problem& problem) {
  bool found = false;
  FJ_NO_UNROLL
  for (int i = lane_index(); i <= problem.batch; i += kWarpThreads) {
    found |= boundary_fault(FaultKind::query_boundary, problem.q, i).kind != FaultKind::none;
    found |= boundary_fault(FaultKind::key_boundary, problem.kv, i).kind != FaultKind::none;
  }
  return any_lane(found);
}

FJ_DEVICE bool is_seen(const Step& step, const Bindings& bindings, int kv) {
  const Limits& limits = step.limits;
  const Interval queries = Interval{step.rows.position, step.rows.position + step.stored_rows - 1} &
                           limits.rows & Interval{kv - limits.offsets.max, kv - limits.offsets.min};
  if (queries.empty() || !limits.columns.contains(kv)) return false;
  if (!Variant::kHasResidual || (step.flags & Step::kCutByResidual) == 0) return true;
  const Context at = step.context(bindings);
  const auto reads = Variant::read_column(at, kv);
  FJ_NO_UNROLL
  for (int q = queries.min; q <= queries.max; ++q) {
    if (Variant::visible(at, q, kv, reads)) return true;
  }
  return false;
}

// For a step's key at `place`, once a loader has missed a page. The mask decides, as a page that no
// query sees may have been freed.
FJ_DEVICE void check_page(const Walk& walk, const Bindings& bindings, const Step& step, int place) {
  const CacheIndex& cache = walk.cache;
  if (cache.page_table == nullptr || !is_seen(step, bindings, step.columns.position + place))
    return;
  raise_unless_padding(walk.faults, cache,
                       page_fault(cache, step.global_batch, step.columns.row + place));
}

}  // namespace fj
