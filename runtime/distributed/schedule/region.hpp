#pragma once

#include <algorithm>
#include <cstdint>
#include <string>
#include <vector>

#include "runtime/distributed/detail.hpp"

namespace flashjit::distributed::detail {

/// [begin, end) of tokens or of heads.
struct Extent {
  int begin = 0;
  int end = 0;

  [[nodiscard]] int size() const { return std::max(end - begin, 0); }
  [[nodiscard]] bool empty() const { return end <= begin; }
  [[nodiscard]] bool contains(Extent other) const {
    return begin <= other.begin && other.end <= end;
  }
  [[nodiscard]] Extent operator&(Extent other) const {
    return {std::max(begin, other.begin), std::min(end, other.end)};
  }
  [[nodiscard]] Extent hull(Extent other) const {
    return {std::min(begin, other.begin), std::max(end, other.end)};
  }
  auto operator<=>(const Extent&) const = default;
};

/// Part `index` of `length` cut into `parts`; the first `length % parts` are one longer.
Extent part_of(int length, int parts, int index);

/// Some heads of some tokens, in every batch entry. One token of one head is a cell.
struct Region {
  Extent tokens;
  Extent heads;

  [[nodiscard]] std::int64_t cells() const { return std::int64_t{tokens.size()} * heads.size(); }
  [[nodiscard]] bool empty() const { return tokens.empty() || heads.empty(); }
  [[nodiscard]] Region operator&(const Region& other) const {
    return {tokens & other.tokens, heads & other.heads};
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
