#pragma once

#include <algorithm>
#include <array>

#include "runtime/cpu/kernels.hpp"

/// From rows in memory to positions in sequences, packed or not. It relies on check_sequences().
namespace flashjit::detail::cpu {

struct Span {
  int begin = 0;
  int end = 0;

  [[nodiscard]] bool empty() const { return end <= begin; }
  [[nodiscard]] int size() const { return std::max(end - begin, 0); }
  [[nodiscard]] Span within(Span other) const {
    return {std::max(begin, other.begin), std::min(end, other.end)};
  }
  [[nodiscard]] Span shifted(int offset) const { return {begin + offset, end + offset}; }

  [[nodiscard]] int num_pieces(int piece_size) const {
    return (size() + piece_size - 1) / piece_size;
  }
  [[nodiscard]] Span piece(int number, int piece_size) const {
    return Span{begin, begin + piece_size}.shifted(number * piece_size).within(*this);
  }
};

/// The queries or the keys of one sequence.
struct SequenceSide {
  Span held;       ///< the positions that the call's tensors hold
  int row_offset;  ///< row = position + row_offset
  int length;
  int start;

  [[nodiscard]] Span positions_in(Span rows) const {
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
Span sequences_in(const fj::Problem& problem, const fj::Side& side, int entry, Span rows);
/// The rows that belong to a sequence. They lie within [0, side.rows] even if there are none.
Span owned_rows(const fj::Problem& problem, const fj::Side& side);
/// Those of `rows` before the first sequence, and those after the last.
std::array<Span, 2> unowned_rows(const fj::Problem& problem, const fj::Side& side, Span rows);

/// Some rows of one head.
struct RowBlock {
  int entry;
  int head;
  Span rows;
};

/// Cuts tensors into blocks, to be shared among threads.
struct BlockGrid {
  int entries;
  int heads;
  int rows;
  int block_rows;

  [[nodiscard]] Index size() const {
    return Index{entries} * heads * Span{0, rows}.num_pieces(block_rows);
  }
  /// Late rows come first: under a causal mask they cost most, and cheap tasks should end a call.
  [[nodiscard]] RowBlock operator[](Index task) const;
};

}  // namespace flashjit::detail::cpu
