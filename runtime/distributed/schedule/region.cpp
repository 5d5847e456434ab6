#include "runtime/distributed/schedule/region.hpp"

#include <algorithm>
#include <array>

#include <fmt/core.h>

namespace flashjit::distributed::detail {

Extent part_of(int length, int parts, int index) {
  const auto start = [&](int part) {
    return part * (length / parts) + std::min(part, length % parts);
  };
  return {start(index), start(index + 1)};
}

std::vector<Extent> united(std::vector<Extent> ranges) {
  std::ranges::sort(ranges);
  std::size_t kept = 0;
  for (const Extent range : ranges) {
    if (range.empty()) continue;
    if (kept > 0 && range.begin <= ranges[kept - 1].end) {
      ranges[kept - 1] = ranges[kept - 1].hull(range);
    } else {
      ranges[kept++] = range;
    }
  }
  ranges.resize(kept);
  return ranges;
}

std::vector<Extent> without(const std::vector<Extent>& ranges, Extent cut) {
  std::vector<Extent> kept;
  for (const Extent range : ranges) {
    for (const Extent side : {Extent{range.begin, cut.begin}, Extent{cut.end, range.end}}) {
      if (!side.within(range).empty()) kept.push_back(side.within(range));
    }
  }
  return kept;
}

int size_of(const std::vector<Extent>& ranges) {
  int size = 0;
  for (const Extent range : ranges) size += range.size();
  return size;
}

std::vector<Region> take(std::vector<Region>& set, const Region& cut) {
  std::vector<Region> taken;
  std::vector<Region> kept;
  for (const Region& region : set) {
    const Region common = region & cut;
    if (common.empty()) {
      kept.push_back(region);
      continue;
    }
    taken.push_back(common);
    const std::array<Region, 4> around{{
        {{region.tokens.begin, common.tokens.begin}, region.heads},
        {{common.tokens.end, region.tokens.end}, region.heads},
        {common.tokens, {region.heads.begin, common.heads.begin}},
        {common.tokens, {common.heads.end, region.heads.end}},
    }};
    for (const Region& piece : around) {
      if (!piece.empty()) kept.push_back(piece);
    }
  }
  set = std::move(kept);
  return taken;
}

std::int64_t cells_in(const std::vector<Region>& set) {
  std::int64_t cells = 0;
  for (const Region& region : set) cells += region.cells();
  return cells;
}

std::string to_text(Extent extent) { return fmt::format("{}:{}", extent.begin, extent.end); }

std::string to_text(const Region& region) {
  return fmt::format("tokens {} of heads {}", to_text(region.tokens), to_text(region.heads));
}

}  // namespace flashjit::distributed::detail
