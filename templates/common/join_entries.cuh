// The kernel after a forward kernel that gathers queries: it joins each query's partial results.
#pragma once

#include "common/entry_parts.cuh"
#include "common/max_score.cuh"
#include "common/mma_store.cuh"
#include "common/sort_lists.cuh"

namespace fj {

// A warp for each list, which takes the parts in its order.
FJ_DEVICE void join_entries(const ForwardParameters& p, const Bindings&) {
  const Walk& walk = p.walk;
  const SortedLists& sorted = walk.sorted;
  const int list = grid_thread() / kWarpThreads;
  if (list >= sorted.num_lists()) return;

  EntryPart::Sums out = {};
  MergedRows results;
  for (Merged& row : results.rows) row = {{}, 1, 0};
  const int width = walk.problem.lists.cut.width;
  FJ_NO_UNROLL
  for (int place = 0; place < width; place += kWarpThreads) {
    const int first = list * width + place;
    const bool has_part =
        place + lane_index() < width && sorted.ranks[first + lane_index()].bin >= 0;
    FJ_NO_UNROLL
    for (u32 left = ballot(has_part); left != 0; left &= left - 1)
      EntryPart(walk, first + lowest_bit(left)).merge_into(out, results);
  }

  const ListPlane plane(walk, sorted.rows.quotient(list));
  const Destination to =
      heads_of_query(walk, plane.batch_entry, row_of_list(sorted, list),
                     plane.head_run * walk.order.heads_per_item, for_rows(EntryPart::head));
  MaxScores().store(p, to, 1);  // for a query that has no part
  Epilogue epilogue(p, Step{}, to, results);
  epilogue.finish<Config::kValueDim>(out,
                                     [&] { store_rows<Config::kValueDim>(p.out, to, out, false); });
}

}  // namespace fj
