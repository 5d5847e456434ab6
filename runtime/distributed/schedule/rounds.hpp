#pragma once

#include <span>
#include <vector>

#include "runtime/distributed/schedule/problem.hpp"

namespace flashjit::distributed::detail {

/// The keys that one rank fetches in each of its rounds.
using KeyRounds = std::vector<std::vector<Extent>>;

/// Takes each rank's blocks with foreign keys. A round's messages wait for both ends, so the ranks
/// get rounds of about equal work, and take their keys from different owners at a time.
std::vector<KeyRounds> rounds_of_keys(const Problem& problem, Pass pass,
                                      std::span<const std::vector<Block>> foreign);

}  // namespace flashjit::distributed::detail
