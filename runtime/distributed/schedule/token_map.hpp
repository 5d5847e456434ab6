#pragma once

#include <vector>

#include "flashjit/distributed_schedule.hpp"
#include "runtime/distributed/schedule/region.hpp"

namespace flashjit::distributed::detail {

/// Refuses a group of no ranks or too many, and a rank outside it.
void check_rank(int rank, int ranks);

/// Which rank holds which tokens of one side.
class TokenMap {
 public:
  struct Piece {
    int owner;
    Extent tokens;
  };

  /// By rank and in rising order. Together they hold each token once.
  explicit TokenMap(std::vector<std::vector<Extent>> chunks);
  /// For a schedule that goes by the length alone.
  TokenMap(Schedule schedule, int length, int ranks);
  /// Refuses a sharding that does not give each of `length` tokens to one of `ranks` ranks.
  TokenMap(const Sharding& sharding, int length, int ranks);

  [[nodiscard]] int length() const { return runs_.empty() ? 0 : runs_.back().tokens.end; }
  /// In the order of the rank's rows. A chunk may be empty.
  [[nodiscard]] const std::vector<Extent>& chunks(int rank) const { return chunks_[rank]; }
  /// The same tokens, with adjacent chunks joined and empty ones left out.
  [[nodiscard]] std::vector<Extent> held(int rank) const { return united(chunks_[rank]); }
  [[nodiscard]] int rows(int rank) const { return size_of(chunks_[rank]); }
  /// Whether all of `tokens` are consecutive rows of this rank.
  [[nodiscard]] bool holds(int rank, Extent tokens) const;
  /// Where a token lies in its owner's tensors.
  [[nodiscard]] int row_of(int token) const;
  /// `tokens`, cut wherever the owner changes.
  [[nodiscard]] std::vector<Piece> pieces(Extent tokens) const;

  /// With each `size` neighbouring ranks as one.
  [[nodiscard]] TokenMap of_teams(int size) const;
  [[nodiscard]] std::vector<std::vector<TokenRange>> tokens() const;

 private:
  struct Run : Piece {
    int first_row;
  };
  [[nodiscard]] std::vector<Run>::const_iterator run_of(int token) const;

  std::vector<std::vector<Extent>> chunks_;
  std::vector<Run> runs_;  ///< in the order of the tokens
};

}  // namespace flashjit::distributed::detail
