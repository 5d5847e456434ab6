#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "runtime/distributed/detail.hpp"
#include "support/extent.hpp"

namespace flashjit::distributed::detail {

/// Part `index` of `length` cut into `parts`; the first `length % parts` are one longer.
Extent part_of(int length, int parts, int index);

/// Some heads of some tokens, in every batch entry. One token of one head is a cell.
struct Region {
  Extent tokens;
  Extent heads;

  [[nodiscard]] std::int64_t cells() const { return std::int64_t{tokens.size()} * heads.size(); }
  [[nodiscard]] bool empty() const { return tokens.empty() || heads.empty(); }
  [[nodiscard]] Region operator&(const Region& other) const {
    return {tokens.within(other.tokens), heads.within(other.heads)};
  }
  bool operator==(const Region&) const = default;
};

/// Removes `cut` from a set of disjoint regions, and returns the pieces that went.
std::vector<Region> take(std::vector<Region>& set, const Region& cut);
std::int64_t cells_in(const std::vector<Region>& set);

/// The work of one kernel call: these queries against these keys, for these query heads.
struct Block {
  Extent q;
  Extent kv;
  Extent heads;

  [[nodiscard]] bool empty() const { return q.empty() || kv.empty() || heads.empty(); }
};

std::string to_text(Extent extent);
std::string to_text(const Region& region);

}  // namespace flashjit::distributed::detail
