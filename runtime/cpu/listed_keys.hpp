#pragma once

#include <algorithm>
#include <cstdint>
#include <utility>
#include <vector>

#include "runtime/cpu/kernels.hpp"
#include "support/extent.hpp"

namespace flashjit::detail::cpu {

/// Joins the lists of a tile's queries, where each has its own, into tiles of keys. A tile then
/// costs the same however many of the queries name its keys.
class ListedKeys {
 public:
  /// For each key of a tile, a bit for each query that lists it.
  using Listers = std::uint64_t;
  static_assert(kTileQueries <= 64);

  /// `query` counts from the tile's first. `keys` lie within one block.
  void add(int query, Extent keys) {
    if (keys.empty()) return;
    if (std::ssize(listers_) < keys.end) {
      const int tiles = Extent{0, keys.end}.num_pieces(kTileKeys);
      listers_.resize(std::size_t{1} * tiles * kTileKeys);
      is_touched_.resize(tiles);
    }
    const Listers bit = Listers{1} << query;
    if ((listers_[keys.begin] & bit) != 0) return repeats_.push_back({query, keys});
    for (int key = keys.begin; key < keys.end; ++key) listers_[key] |= bit;
    for (int tile = keys.begin / kTileKeys; tile <= (keys.end - 1) / kTileKeys; ++tile) {
      if (!is_touched_[tile]) touched_.push_back(tile);
      is_touched_[tile] = true;
    }
  }

  /// Calls `visit(keys, the listers of those)` in rising order, and again for keys that a query
  /// names again. It forgets them all.
  template <class Visit>
  void drain(const Visit& visit) {
    while (!touched_.empty()) {
      std::ranges::sort(touched_);
      for (const int tile : touched_) {
        Extent keys{tile * kTileKeys, (tile + 1) * kTileKeys};
        while (listers_[keys.begin] == 0) ++keys.begin;
        while (listers_[keys.end - 1] == 0) --keys.end;
        visit(keys, &listers_[keys.begin]);
        std::fill_n(&listers_[keys.begin], keys.size(), 0);
        is_touched_[tile] = false;
      }
      touched_.clear();
      for (const auto& [query, keys] : std::exchange(repeats_, {})) add(query, keys);
    }
  }

 private:
  struct Entry {
    int query;
    Extent keys;
  };

  std::vector<Listers> listers_;
  std::vector<bool> is_touched_;
  std::vector<int> touched_;
  std::vector<Entry> repeats_;
};

}  // namespace flashjit::detail::cpu
