#pragma once

#include <vector>

#include "flashjit/distributed_schedule.hpp"
#include "runtime/distributed/schedule/region.hpp"

namespace flashjit::distributed::detail {

/// Refuses a group of no ranks or too many, and a rank outside it.
void check_rank(int rank, int ranks);

/// Which rank holds which tokens of one side.
class Sharding {
 public:
  struct Piece {
    int owner;
    Extent tokens;
  };

  Sharding(Schedule schedule, int length, int ranks);

  [[nodiscard]] int length() const { return length_; }
  /// The rank's one or two chunks, in the order of its rows. A chunk may be empty.
  [[nodiscard]] std::vector<Extent> chunks(int rank) const;
  /// The same tokens, with adjacent chunks joined and empty ones left out.
  [[nodiscard]] std::vector<Extent> held(int rank) const;
  [[nodiscard]] int rows(int rank) const;
  /// Whether all of `tokens` are consecutive rows of this rank.
  [[nodiscard]] bool holds(int rank, Extent tokens) const;
  /// Where a token that the rank holds lies in its tensors.
  [[nodiscard]] int row_of(int rank, int token) const;
  /// `tokens`, cut wherever the owner changes.
  [[nodiscard]] std::vector<Piece> pieces(Extent tokens) const;

 private:
  [[nodiscard]] int chunk_of(int token) const;
  [[nodiscard]] int owner_of(int chunk) const;

  int length_;
  int ranks_;
  int num_chunks_;
};

}  // namespace flashjit::distributed::detail
