// Where the forward pass gathers queries, each step has one block of keys, and each of its warps
// some heads of a query that lists the block. Of the step, `row_tile` is then the first of its
// entries in SortedLists, `stored_rows` their number, and `rows` the sequence's first query.
#pragma once

#include "common/parameters.cuh"
#include "common/step.cuh"

namespace fj {

// A missing query has the row of the sequence's first, and no entry.
FJ_DEVICE ListEntry entry_in(const Walk& walk, const Step& step, int query) {
  return query < step.stored_rows ? walk.sorted.entries[step.row_tile + query]
                                  : ListEntry{-1, step.rows.row};
}

FJ_DEVICE int position_in(const Walk& walk, const Step& step, int query) {
  return step.rows.position + entry_in(walk, step, query).row - step.rows.row;
}

// A batch entry, and a run of heads that share their lists.
struct ListPlane {
  int batch_entry;
  u32 head_run;

  FJ_DEVICE ListPlane(const Walk& walk, int in_chunk)
      : batch_entry(walk.order.runs_per_entry.quotient(walk.sorted.first_plane + in_chunk)),
        head_run(walk.order.runs_per_entry.remainder(walk.sorted.first_plane + in_chunk)) {}
};

}  // namespace fj
