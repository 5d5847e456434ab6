#include "runtime/distributed/schedule/waves.hpp"

#include <algorithm>
#include <cmath>

namespace flashjit::distributed::detail {
namespace {

/// Calls of fewer waves are bound by other things.
constexpr double kLeastWaves = 2;

double tiles_in_wave(const Dimensions& size, const Block& block) {
  const int heads = size.region_of(block, Side::keys).heads.size();
  return static_cast<double>(size.multiprocessors) / heads / size.batch;
}

}  // namespace

int keys_in_whole_waves(const Dimensions& size, const Block& block, int keys) {
  const double tiles = tiles_in_wave(size, block);
  const double waves = std::floor((std::floor(1.0 * keys / kTile) + 1 - 1e-6) / tiles);
  return waves < kLeastWaves ? keys : static_cast<int>(waves * tiles + 1e-6) * kTile;
}

void cut_at_waves(const Problem& problem, Assignment& assignment) {
  const Dimensions& size = problem.dimensions;
  for (std::size_t round = 1; round < assignment.rounds.size(); ++round) {
    for (int rank = 0; rank < problem.ranks; ++rank) {
      for (Block& first : assignment.rounds[round - 1][rank]) {
        std::vector<Block>& later = assignment.rounds[round][rank];
        const auto next = std::ranges::find_if(later, [&](const Block& block) {
          return block.q == first.q && block.heads == first.heads &&
                 (block.kv.end == first.kv.begin || block.kv.begin == first.kv.end);
        });
        if (next == later.end() || problem.keys.holds(rank, first.kv) ||
            problem.keys.holds(rank, next->kv)) {
          continue;
        }
        // The nearest end, so that the cuts stay near those between the owners.
        const int keys = first.kv.size();
        const double wave = kTile * tiles_in_wave(size, first);
        const int more = keys_in_whole_waves(size, first, keys + static_cast<int>(wave / 2)) - keys;
        if (keys < kLeastWaves * wave || more >= next->kv.size()) continue;
        if (next->kv.begin == first.kv.end) {
          next->kv.begin = first.kv.end += more;
        } else {
          next->kv.end = first.kv.begin -= more;
        }
      }
    }
  }
}

}  // namespace flashjit::distributed::detail
