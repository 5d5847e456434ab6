#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "runtime/distributed/schedule/region.hpp"

/// Many ranks need the first keys of a long document, and all of them have a part of their dk and
/// dv. So that the owner's link does not carry it all, ranks that hold those keys in different
/// rounds pass them, and the sums so far, from one to the next.
namespace flashjit::distributed::detail {

/// A run of tokens in a buffer.
struct Span {
  Region region;
  std::int64_t first_cell = 0;

  [[nodiscard]] std::int64_t cell_of(int token) const {
    return first_cell + std::int64_t{token - region.tokens.begin} * region.heads.size();
  }
  [[nodiscard]] Span part(Extent tokens) const {
    return {{tokens, region.heads}, cell_of(tokens.begin)};
  }
};

/// `rank` gets a span's inputs from `peer`, or gives it the results.
struct Route {
  int rank;
  Span span;
  int peer;
  bool is_relayed = false;  ///< else the peer is the owner
};

/// Takes routes off the owners that would carry more than any rank's own routes do, and gives them
/// to ranks that hold the same tokens. `held` goes by rank.
std::vector<Route> with_relays(std::vector<Route> routes, std::span<const std::vector<Span>> held);

}  // namespace flashjit::distributed::detail
