// Raises the faults in a call's cu_seqlens and in its requests' lengths, left padding and slots.
// A warp that would be idle does this once a launch, so that no work item waits for it.
#pragma once

#include "common/arithmetic.cuh"
#include "common/index_rules.cuh"
#include "common/raise.cuh"

namespace fj {

// Shares the numbers below `count` among the lanes of one warp in each block.
template <class Visit>
FJ_DEVICE void share_among_blocks(int count, Visit visit) {
  FJ_NO_UNROLL
  for (i64 i = i64{block_index()} * kWarpThreads + lane_index(); i < count;
       i += i64{num_blocks()} * kWarpThreads) {
    visit(static_cast<int>(i));
  }
}

FJ_DEVICE void check_boundaries(FaultRecord* faults, FaultKind kind, const Side& side,
                                int sequences) {
  if (side.cu_seqlens == nullptr) return;
  share_among_blocks(sequences + 1,
                     [&](int i) { raise_fault(faults, boundary_fault(kind, side, i)); });
}

FJ_DEVICE void raise_unless_padding(FaultRecord* faults, const CacheIndex& cache,
                                    const Fault& fault) {
  if (fault.kind == FaultKind::none || is_padding_request(cache, fault.subject)) return;
  raise_fault(faults, fault);
}

FJ_DEVICE void check_requests(FaultRecord* faults, const CacheIndex& cache, const Side& queries,
                              int requests) {
  check_boundaries(faults, FaultKind::query_boundary, queries, requests);
  check_boundaries(faults, FaultKind::new_boundary, cache.fresh, requests);
  share_among_blocks(requests, [&](int request) {
    raise_unless_padding(faults, cache, request_fault(cache, request));
  });
}

}  // namespace fj
