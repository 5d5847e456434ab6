#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "flashjit/tensor.hpp"
#include "runtime/distributed/detail.hpp"
#include "support/extent.hpp"

namespace flashjit::distributed::detail {

/// Part `index` of `length` cut into `parts`; the first `length % parts` are one longer.
Extent part_of(int length, int parts, int index);

/// The same tokens as rising ranges, of which none is empty and no two touch.
std::vector<Extent> united(std::vector<Extent> ranges);
std::vector<Extent> without(const std::vector<Extent>& ranges, Extent cut);
int size_of(const std::vector<Extent>& ranges);
using flashjit::size_of;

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
