#include "runtime/explain/census.hpp"

#include <algorithm>

#include <fmt/core.h>

#include "support/thread_pool.hpp"

namespace flashjit::detail {
namespace {

constexpr std::int64_t kPictureSize = 64;
constexpr std::int64_t kMostEvaluatedCells = 1 << 18;  // a dense mask of 32768 x 32768

std::int64_t ceil_div(std::int64_t a, std::int64_t b) { return (a + b - 1) / b; }

/// The tiles that one character shows.
struct Square {
  std::atomic<std::int64_t> partial = 0, full = 0;
};

void draw(const Tiling& tiling, const std::vector<Square>& squares, TileExplanation& tiles) {
  const std::int64_t step = tiles.picture_step;
  for (std::int64_t row = 0; row < tiling.rows(); row += step) {
    std::string& line = tiles.picture.emplace_back();
    for (std::int64_t column = 0; column < tiling.columns(); column += step) {
      const auto& [partial, full] = squares[row / step * kPictureSize + column / step];
      const std::int64_t all =
          std::min(step, tiling.rows() - row) * std::min(step, tiling.columns() - column);
      line += full == all ? '#' : partial + full == 0 ? '.' : '+';
      tiles.partial += partial;
      tiles.full += full;
      tiles.empty += all - partial - full;
    }
  }
}

}  // namespace

TileExplanation take_census(const Tiling& tiling, const std::string& uncounted) {
  const std::int64_t step =
      ceil_div(std::max<std::int64_t>({tiling.rows(), tiling.columns(), 1}), kPictureSize);
  std::vector<Square> squares(kPictureSize * kPictureSize);
  std::atomic<std::int64_t> budget = kMostEvaluatedCells;
  ThreadPool pool(0);
  std::vector<std::optional<RowWalker>> walkers(pool.threads());
  pool.run(tiling.rows(), [&](std::int64_t row, int worker) {
    if (budget < 0) return;
    std::optional<RowWalker>& walker = walkers[worker];
    if (!walker) walker.emplace(tiling, uncounted.empty() ? &budget : nullptr);
    for (const auto& [column, verdict] : walker->walk(row)) {
      Square& square = squares[row / step * kPictureSize + column / step];
      ++(verdict == Verdict::full ? square.full : square.partial);
    }
  });
  if (budget < 0) {
    return take_census(tiling, fmt::format("as bounds leave over {} cells undecided; a table may "
                                           "skip more",
                                           kMostEvaluatedCells));
  }

  TileExplanation tiles;
  tiles.tile_queries = tiling.query.tile_q;
  tiles.tile_keys = tiling.query.tile_k;
  tiles.has_table = tiling.has_table;
  tiles.uncounted = uncounted;
  tiles.picture_step = step;
  draw(tiling, squares, tiles);
  if (!uncounted.empty()) return tiles;
  TileWork& total = tiles.work.emplace();
  for (const std::optional<RowWalker>& walker : walkers) {
    if (!walker) continue;
    total.computed += walker->work().computed;
    total.needed += walker->work().needed;
    total.computed_pairs += walker->work().computed_pairs;
    total.visible_pairs += walker->work().visible_pairs;
  }
  return tiles;
}

}  // namespace flashjit::detail
