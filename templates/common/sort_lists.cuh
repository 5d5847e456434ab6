// The three kernels that fill SortedLists: a counting sort by block of keys. Atomics leave a
// block's entries in any order, which no result shows, as the rows of a tile do not affect each
// other.
#pragma once

#include "common/gathered_keys.cuh"
#include "common/sequence.cuh"
#include "common/sorted_lists.cuh"

namespace fj {

FJ_DEVICE int grid_thread() { return block_index() * kRowThreads + thread_index(); }

FJ_DEVICE int sequence_of_row(const Problem& problem, int row) {
  int first = -1;
  for (int last = problem.batch; first < last;) {
    const int middle = first + (last - first + 1) / 2;
    first_token(problem.q, middle, problem.batch) <= row ? first = middle : last = middle - 1;
  }
  return first;
}

FJ_DEVICE int row_of_list(const SortedLists& sorted, int list) {
  return sorted.first_row + sorted.rows.remainder(list);
}

// -1 for padding, and for a block that the band hides.
FJ_DEVICE int bin_of(const Walk& walk, const Bindings& bindings, int entry) {
  const Problem& problem = walk.problem;
  const SortedLists& sorted = walk.sorted;
  const int list = sorted.width.quotient(entry);
  const int row = row_of_list(sorted, list);
  const ListPlane plane(walk, sorted.rows.quotient(list));
  const int head = plane.head_run * walk.order.heads_per_item;
  const Sequence sequence =
      Sequence::at(walk, Config::kPacked ? sequence_of_row(problem, row) : plane.batch_entry);
  if (sequence.is_padding(problem)) return -1;

  const auto report = [&](const Fault& fault) { raise_list_fault(walk, fault); };
  const ListRow listed = list_row(problem, sequence.index, group_of(problem, head), row, report);
  const int place = sorted.width.remainder(entry);
  const int block = place < listed.size ? listed.cut[place] : -1;
  const int blocks = blocks_in(sequence.kv.rows);
  report(index_fault(sequence.index, row, block, blocks));
  if (u32(block) >= u32(blocks)) return -1;

  const Band band = Variant::band(sequence.context(problem, bindings, head));
  const Limits limits{band.q, band.kv, band.diagonal};
  const int q = row - sequence.q.row;
  const Interval keys = sequence.kv.positions(Config::kKeyBlock, block, block);
  if ((limits.seen_by_any({q, q}) & keys).empty()) return -1;
  return sorted.rows.quotient(list) * walk.order.kv_slots.value() + sequence.kv.slot + block;
}

// A thread for each entry.
FJ_DEVICE void count_entries(const ForwardParameters& p, const Bindings& bindings) {
  const SortedLists& sorted = p.walk.sorted;
  const int entry = grid_thread();
  if (entry == 0) *sorted.totals = {};
  if (entry >= sorted.num_entries()) return;
  const int bin = bin_of(p.walk, bindings, entry);
  const int rank = bin < 0 ? 0 : static_cast<int>(atomic_add(sorted.counts + bin, 1));
  sorted.ranks[entry] = {bin, rank};
}

// A thread for each bin. It leaves the counts at 0 for the next chunk.
FJ_DEVICE void make_items(const ForwardParameters& p, const Bindings&) {
  const SortedLists& sorted = p.walk.sorted;
  const int bin = grid_thread();
  if (bin >= sorted.planes * p.walk.order.kv_slots.value()) return;
  const int count = static_cast<int>(sorted.counts[bin]);
  if (count == 0) return;
  sorted.counts[bin] = 0;
  const int items = (count + kEntriesInItem - 1) / kEntriesInItem;
  const u64 before = atomic_add(reinterpret_cast<u64*>(sorted.totals), u64(count) << 32 | items);
  const int start = sorted.starts[bin] = static_cast<int>(before >> 32);
  FJ_NO_UNROLL
  for (int i = 0; i < items; ++i) {
    sorted.items[u32(before) + i] = {bin, start + i * kEntriesInItem,
                                     least(count - i * kEntriesInItem, kEntriesInItem)};
  }
}

// A thread for each entry.
FJ_DEVICE void place_entries(const ForwardParameters& p, const Bindings&) {
  const SortedLists& sorted = p.walk.sorted;
  const int entry = grid_thread();
  if (entry >= sorted.num_entries()) return;
  const auto [bin, rank] = sorted.ranks[entry];
  if (bin < 0) return;
  sorted.entries[sorted.starts[bin] + rank] = {entry,
                                               row_of_list(sorted, sorted.width.quotient(entry))};
}

}  // namespace fj
