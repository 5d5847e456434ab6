#pragma once

#include <vector>

#include "runtime/distributed/schedule/problem.hpp"

namespace flashjit::distributed::detail {

/// Who computes which blocks, and when. This is all that tells one schedule from another: the
/// messages and merges follow from it. The blocks of one rank in one round have the same heads.
struct Assignment {
  using Round = std::vector<std::vector<Block>>;  ///< by rank

  std::vector<Round> rounds;
  /// No two blocks share a query (or a key) of a head, so its result is final where it is computed.
  bool sole_queries = false;
  bool sole_keys = false;
  /// Many ranks may need one owner's keys in the same round, so others should help to carry them.
  bool relays_keys = false;
};

/// Collects an Assignment. Blocks are trimmed to what the mask may show, and empty blocks and
/// rounds are left out.
class Assigner {
 public:
  explicit Assigner(const Problem& problem) : problem_(problem) {}

  void add(int round, int rank, const Block& whole);
  /// All heads of one rank's queries against another's keys.
  void add_chunks(int round, int rank, int query_owner, int key_owner);
  Assignment finish();

 private:
  const Problem& problem_;
  std::vector<Assignment::Round> rounds_;
};

}  // namespace flashjit::distributed::detail
