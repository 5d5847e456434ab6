// Reads a call's lists of blocks. The host includes this file too.
#pragma once

#include "common/fault.cuh"
#include "common/interval.cuh"
#include "common/problem.cuh"

namespace fj {

struct ListedBlock {
  int number;  // negative: padding
  bool is_full;
};

// One block of queries' two lists, end to end.
struct ListRow {
  const int* cut;
  const int* full;
  int num_cut;
  int size;

  constexpr ListedBlock operator[](int place) const {
    return {*(place < num_cut ? cut + place : full + (place - num_cut)), place >= num_cut};
  }
};

constexpr int group_of(const Problem& problem, int head) {
  return head / (problem.heads / problem.lists.groups);
}

// Calls report(fault) for each count, which it then cuts to the list's width.
template <class Report>
constexpr ListRow list_row(const Problem& problem, int sequence, int group, int row,
                           Report report) {
  const auto at = [&](const ListView& view) {
    return view.data + sequence * view.batch_stride + group * view.group_stride +
           row * view.row_stride;
  };
  const auto size_of = [&](const BlockList& list) {
    const int count = list.counts.data == nullptr ? list.width : *at(list.counts);
    const int size = clamped(count, 0, list.width);
    report(size == count ? Fault{}
                         : Fault{FaultKind::block_count, row, count, list.width, sequence});
    return size;
  };
  const BlockLists& lists = problem.lists;
  const int num_cut = size_of(lists.cut);
  return {at(lists.cut.indices), at(lists.full.indices), num_cut, num_cut + size_of(lists.full)};
}

// The least index that is a fault in a row of the lists, for the sequence with these `queries` and
// so many keys. Packed sequences may share a row, which may then name blocks that only one has.
constexpr int index_limit(const Problem& problem, int row, Interval queries, int keys) {
  const BlockLists& lists = problem.lists;
  const int first = row * lists.q_block;
  const bool is_own =
      queries.contains(first) && queries.contains(least(first + lists.q_block, problem.q.rows) - 1);
  return ((is_own ? keys : problem.kv.rows) + lists.kv_block - 1) / lists.kv_block;
}

constexpr Fault index_fault(int sequence, int row, int index, int limit) {
  return index < limit ? Fault{} : Fault{FaultKind::block, row, index, limit, sequence};
}

}  // namespace fj
