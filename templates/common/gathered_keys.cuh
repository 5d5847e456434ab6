// Finds the keys of a step whose query has a list of its own. All its rows then see the same keys,
// so the mask is evaluated once for each key, and a hidden one is never read.
#pragma once

#include "common/block_lists.cuh"
#include "common/walk_checks.cuh"

namespace fj {

struct ListedKey {
  int position = -1;  // within its sequence; -1: it is hidden
  int entry = -1;     // the batch entry, slot or page; -1: it reads as zeros
  int row = 0;
};

FJ_DEVICE int blocks_in(int keys) {
  return u32(keys + Config::kKeyBlock - 1) / greatest(Config::kKeyBlock, 1);
}

// The rows that the step's item has of a tensor that has been through heads_as_rows().
FJ_DEVICE TileSide heads_of(const Walk& walk, const Step& step) {
  return {step.head, 0, step.rows.loaded * walk.order.heads_per_item};
}

// Its `detail` is the sequence.
FJ_DEVICE void raise_list_fault(const Walk& walk, const Fault& fault) {
  if (fault.kind == FaultKind::none) return;
  if (Config::kDecode && is_padding_request(walk.cache, fault.detail)) return;
  raise_fault(walk.faults, fault);
}

FJ_DEVICE ListedKey find_key(const Walk& walk, const Bindings& bindings, const Step& step,
                             int column) {
  constexpr u32 kBlock = greatest(Config::kKeyBlock, 1);
  if (column >= step.columns.loaded) return {};
  const ListView& lists = walk.problem.lists.cut.indices;
  const u32 place = step.columns.position + column;
  const int block =
      lists.data[step.batch_entry * lists.batch_stride + step.cell * lists.group_stride +
                 step.rows.row * lists.row_stride + place / kBlock];
  const int sequence = step.global_batch - walk.problem.batch_offset;
  const int blocks = blocks_in(step.kv_len);
  if (u32(block) >= u32(blocks)) {
    raise_list_fault(walk, index_fault(sequence, step.rows.row, block, blocks));
    return {};
  }

  const int q = step.rows.position;
  const int kv = block * kBlock + place % kBlock;
  if (!step.limits.seen_by_any({q, q}).contains(kv)) return {};
  if (Variant::kHasResidual) {
    const Context at = step.context(bindings);
    if (!Variant::visible(at, q, kv, Variant::read_column(at, kv))) return {};
  }

  const int row = step.columns.row + kv;
  if (!Config::kDecode) return {kv, step.batch_entry, row};
  const CacheIndex& cache = walk.cache;
  const int entry = entry_of(cache, sequence, row);
  if (entry < 0 && cache.page_table != nullptr) {
    raise_unless_padding(walk.faults, cache, page_fault(cache, sequence, row));
  }
  return {kv, entry, row_in_entry(cache, row)};
}

}  // namespace fj
