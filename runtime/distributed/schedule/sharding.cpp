#include "runtime/distributed/schedule/sharding.hpp"

#include "runtime/distributed/schedule/schedules.hpp"
#include "support/fail.hpp"

namespace flashjit::distributed::detail {
namespace {

bool folds_tokens(Schedule schedule) {
  return schedule != Schedule::automatic && rules_of(schedule).folds_tokens;
}

}  // namespace

void check_rank(int rank, int ranks) {
  constexpr int kMost = Simulation::kMaxRanks;
  if (ranks < 1 || ranks > kMost)
    fail("the number of ranks is {}; it must be from 1 to {}", ranks, kMost);
  if (rank < 0 || rank >= ranks) fail("the rank is {}; it must be from 0 to {}", rank, ranks - 1);
}

Sharding::Sharding(Schedule schedule, int length, int ranks)
    : length_(length), ranks_(ranks), num_chunks_(folds_tokens(schedule) ? 2 * ranks : ranks) {}

std::vector<Extent> Sharding::chunks(int rank) const {
  const Extent first = part_of(length_, num_chunks_, rank);
  if (num_chunks_ == ranks_) return {first};
  return {first, part_of(length_, num_chunks_, num_chunks_ - 1 - rank)};
}

std::vector<Extent> Sharding::held(int rank) const {
  std::vector<Extent> runs;
  for (const Extent chunk : chunks(rank)) {
    if (chunk.empty()) continue;
    if (!runs.empty() && runs.back().end == chunk.begin) {
      runs.back().end = chunk.end;
    } else {
      runs.push_back(chunk);
    }
  }
  return runs;
}

int Sharding::rows(int rank) const {
  int rows = 0;
  for (const Extent chunk : chunks(rank)) rows += chunk.size();
  return rows;
}

bool Sharding::holds(int rank, Extent tokens) const {
  if (tokens.empty() || !Extent{0, length_}.contains(tokens)) return false;
  for (int chunk = chunk_of(tokens.begin); chunk <= chunk_of(tokens.end - 1); ++chunk) {
    if (owner_of(chunk) != rank) return false;
  }
  return true;
}

int Sharding::row_of(int rank, int token) const {
  const Extent first = part_of(length_, num_chunks_, rank);
  if (token < first.end) return token - first.begin;
  return first.size() + token - part_of(length_, num_chunks_, num_chunks_ - 1 - rank).begin;
}

std::vector<Sharding::Piece> Sharding::pieces(Extent tokens) const {
  std::vector<Piece> pieces;
  if (tokens.empty()) return pieces;
  for (int chunk = chunk_of(tokens.begin); chunk <= chunk_of(tokens.end - 1); ++chunk) {
    const Extent part = tokens.within(part_of(length_, num_chunks_, chunk));
    if (!pieces.empty() && pieces.back().owner == owner_of(chunk)) {
      pieces.back().tokens.end = part.end;
    } else {
      pieces.push_back({owner_of(chunk), part});
    }
  }
  return pieces;
}

int Sharding::chunk_of(int token) const {
  const int short_size = length_ / num_chunks_;
  const int num_long = length_ % num_chunks_;
  const int in_long = num_long * (short_size + 1);
  return token < in_long ? token / (short_size + 1) : num_long + (token - in_long) / short_size;
}

int Sharding::owner_of(int chunk) const { return chunk < ranks_ ? chunk : num_chunks_ - 1 - chunk; }

}  // namespace flashjit::distributed::detail
