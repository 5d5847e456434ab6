#pragma once

#include <array>

#include "runtime/cpu/kernels.hpp"
#include "support/extent.hpp"

/// From rows in memory to positions in sequences, packed or not. It relies on check_sequences().
namespace flashjit::detail::cpu {

/// The queries or the keys of one sequence.
struct SequenceSide {
  Extent held;     ///< the positions that the call's tensors hold
  int row_offset;  ///< row = position + row_offset
  int length;
  int start;

  [[nodiscard]] Extent positions_in(Extent rows) const {
    return rows.shifted(-row_offset).within(held);
  }
};

struct CallSequence {
  int entry;  ///< along the tensors' batch axis
  int batch;  ///< as expressions see it
  SequenceSide q;
  SequenceSide kv;
};

/// The size of the tensors' batch axis.
int num_entries(const fj::Problem& problem);
CallSequence sequence_of(const fj::Problem& problem, int number);
/// The numbers of the sequences that may have some of `rows` of `side` in batch entry `entry`.
Extent sequences_in(const fj::Problem& problem, const fj::Side& side, int entry, Extent rows);
/// The rows that belong to a sequence. They lie within [0, side.rows] even if there are none.
Extent owned_rows(const fj::Problem& problem, const fj::Side& side);
/// Those of `rows` before the first sequence, and those after the last.
std::array<Extent, 2> unowned_rows(const fj::Problem& problem, const fj::Side& side, Extent rows);

/// Some rows of one head.
struct RowBlock {
  int entry;
  int head;
  Extent rows;
};

/// Cuts tensors into blocks, to be shared among threads.
struct BlockGrid {
  int entries;
  int heads;
  int rows;
  int block_rows;

  [[nodiscard]] Index size() const {
    return Index{entries} * heads * Extent{0, rows}.num_pieces(block_rows);
  }
  /// Late rows come first: under a causal mask they cost most, and cheap tasks should end a call.
  [[nodiscard]] RowBlock operator[](Index task) const;
};

}  // namespace flashjit::detail::cpu
