#include "runtime/distributed/schedule/region.hpp"

#include <array>

#include <fmt/core.h>

namespace flashjit::distributed::detail {

Extent part_of(int length, int parts, int index) {
  const auto start = [&](int part) {
    return part * (length / parts) + std::min(part, length % parts);
  };
  return {start(index), start(index + 1)};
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
