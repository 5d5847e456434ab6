// Where each query has a list of its own and an item holds a block of keys, a step's columns are
// heads of a few of the queries that list it. `columns` then has the sequence's first query, and
// the number of heads. The tensors of the queries have been through heads_as_rows().
#pragma once

#include "common/parameters.cuh"
#include "common/step.cuh"

namespace fj {

// The rows end the step, where such a kernel needs nothing else. -1: the query is missing.
constexpr int kFirstGatheredWord = sizeof(Step) / sizeof(int) - kQueriesInStep;
FJ_DEVICE int gathered_row(const Step& step, int query) {
  return reinterpret_cast<const int*>(&step)[kFirstGatheredWord + query];
}
FJ_DEVICE void set_gathered_row(Step& step, int query, int row) {
  reinterpret_cast<int*>(&step)[kFirstGatheredWord + query] = row;
}

// A missing query has that of the sequence's first.
FJ_DEVICE int gathered_position(const Step& step, int query) {
  return step.columns.position + greatest(gathered_row(step, query) - step.columns.row, 0);
}

FJ_DEVICE TileSide gathered_heads(const Step& step, int query) {
  return {step.head, 0, gathered_row(step, query) < 0 ? 0 : step.columns.loaded};
}

}  // namespace fj
