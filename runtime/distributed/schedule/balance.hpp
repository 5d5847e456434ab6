#pragma once

#include "runtime/distributed/schedule/assignment.hpp"

/// The schedule `balanced`. Both parts need the visibility to have a survey.
namespace flashjit::distributed::detail {

/// Gives each rank as many queries as the order-keeping schedules do, in a few ranges, so that each
/// `team` of neighbouring ranks has the same work.
TokenMap balance_tokens(const Visibility& visibility, const Dimensions& size, int ranks, int team);

/// Each rank computes its own queries, and fetches the keys that they see.
Assignment fetch_seen_keys(const Problem& problem, Pass pass);

}  // namespace flashjit::distributed::detail
