// Finds where the ids of a mask such as document[q] == document[kv] change.
#pragma once

#include "common/documents.cuh"
#include "common/sequence.cuh"

namespace fj {

// A warp for each stretch of each plane. No id may have two runs. Neighbours alone show that, if
// the ids rise up to the last run, which may be padding and so have any id that no other has.
FJ_DEVICE void find_documents(const Walk& walk, const Bindings& bindings, int number) {
  const int stretches = stretches_in(walk.problem.kv.rows);
  const Sequence sequence = Sequence::at(walk, number / stretches);
  const Context at = sequence.context(walk.problem, bindings, 0);
  const Interval tokens = sequence.kv.positions();
  const int first = tokens.min + number % stretches * kStretchRows;
  const auto last_id = Variant::key_id(at, tokens.max);
  u32 changes = 0;
  bool is_wrong = false;
  // No branch, so that all the reads are in flight together.
  FJ_UNROLL
  for (int i = 0; i < kStretchRows / kWarpThreads; ++i) {
    const int token = first + i * kWarpThreads + lane_index();
    const auto id = Variant::key_id(at, least(token, tokens.max));
    const auto before = Variant::key_id(at, clamped(token - 1, tokens.min, tokens.max));
    const bool may_change = (before != last_id) & ((before < id) | (id == last_id));
    is_wrong |=
        (Variant::query_id(at, least(token, tokens.max)) != id) | ((id != before) & !may_change);
    changes |= u32{id != before} << i;
  }

  DocumentStarts& starts = Documents(walk, sequence.index).starts_in(number % stretches);
  int count = any_lane(is_wrong) ? kMostStarts + 1 : 0;
  for (u32 lanes; count <= kMostStarts && (lanes = ballot(changes != 0)) != 0;) {
    const int place = count + count_bits(lanes & ((1U << lane_index()) - 1));
    if (changes != 0 && place < kMostStarts)
      starts.rows[place] = lowest_bit(changes) * kWarpThreads + lane_index();
    changes &= changes - 1;
    count += count_bits(lanes);
  }
  if (lane_index() == 0) starts.count = count;
}

}  // namespace fj
