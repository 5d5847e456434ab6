// Writes each token's keys and values to the slot that a mapping gives it.
#pragma once

#include "common/arithmetic.cuh"
#include "common/carry.cuh"
#include "common/raise.cuh"
#include "common/slot_mapping.cuh"
#include "ptx/warp.cuh"

namespace fj {

// Slots come in runs, and two runs overlap only if the first slot of one lies in the other. So a
// warp takes the first slots among 32 tokens, and seeks each among kRowThreads tokens.
FJ_DEVICE void find_repeats(const SlotAppendCall& call, int first_seeker, int first_sought) {
  constexpr int kEach = kRowThreads / kWarpThreads;
  const SlotMapping& mapping = call.mapping;
  const int token = first_seeker + thread_index();
  const int slot = mapping.slot_of(token);
  const int previous = mapping.slot_of(token - 1);
  int others[kEach];
  FJ_UNROLL
  for (int i = 0; i < kEach; ++i)
    others[i] = mapping.slot_of(first_sought + i * kWarpThreads + lane_index());
  const bool starts_run = slot == 0 || (slot > 0 && previous != slot - 1);
  FJ_NO_UNROLL
  for (u32 starts = ballot(starts_run); starts != 0; starts &= starts - 1) {
    const int seeker = token - lane_index() + lowest_bit(starts);
    const int sought = shuffle(slot, lowest_bit(starts));
    int twin = seeker;
    FJ_UNROLL
    for (int i = 0; i < kEach; ++i) {
      const int other = first_sought + i * kWarpThreads + lane_index();
      if (others[i] == sought && other != seeker) twin = other;
    }
    if (twin == seeker) continue;
    raise_fault(call.faults,
                {FaultKind::repeated_slot, least(seeker, twin), greatest(seeker, twin), sought});
  }
}

FJ_DEVICE void append_slots(const SlotAppendCall& call) {
  const SlotMapping& mapping = call.mapping;
  if (block_index() >= call.first_checking_block) {
    return for_each_square(mapping.tokens, call.first_checking_block,
                           [&](int row, int column) { find_repeats(call, row, column); });
  }
  const AppendPart& part = block_index() >= call.v.first_block ? call.v : call.k;
  const u32 index = (block_index() - part.first_block) * u32{kRowThreads / kLanesPerRow} +
                    thread_index() / kLanesPerRow;
  const int head = index % part.extents.heads;
  const int token = index / part.extents.heads;
  const int slot = mapping.slot_of(token);
  if (slot < 0) return;
  if (slot >= mapping.slots) return raise_fault(call.faults, mapping.fault_of(token, slot));
  const i64 source = offset_of(part.source, 0, token, head);
  const i64 target = offset_of(part.target, mapping.page_rows.quotient(slot),
                               mapping.page_rows.remainder(slot), head);
  carry_vector(part, source, target, 0, head,
               [&](int column) { return Chunk::load(part.source, source + column); });
}

}  // namespace fj
