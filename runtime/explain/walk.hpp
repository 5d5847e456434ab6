#pragma once

#include <atomic>
#include <cstdint>
#include <map>
#include <optional>
#include <utility>

#include "flashjit/explanation.hpp"
#include "runtime/explain/mask_bindings.hpp"
#include "runtime/explain/residual.hpp"

/// The tiles that a GPU visits, found on the host by the rules of templates/common/tile_source.cuh.
namespace flashjit::detail {

/// Head 0 of a call's first sequence, cut into tiles.
struct Tiling {
  Analysis analysis;    ///< of the mask alone
  fj::Problem problem;  ///< of that head and sequence alone, with its lists if they are given
  Sequence sequence;
  TileQuery query;
  MaskBindings bound;
  bool has_table;
  bool short_first_tile;

  /// What the first tile of queries lacks. With lists they lie at multiples of their size in
  /// memory.
  [[nodiscard]] std::int64_t lead() const {
    if (short_first_tile)
      return fj::short_tile_lead(static_cast<int>(query.seq_q), static_cast<int>(query.tile_q));
    return problem.lists.q_block == 0 ? 0 : sequence.q_start % query.tile_q;
  }
  [[nodiscard]] std::int64_t rows() const {
    return query.seq_q == 0 ? 0 : (lead() + query.seq_q + query.tile_q - 1) / query.tile_q;
  }
  [[nodiscard]] std::int64_t columns() const {
    return (query.seq_k + query.tile_k - 1) / query.tile_k;
  }
};

/// Each thread needs its own.
class RowWalker {
 public:
  /// Each cell that it evaluates costs one of `budget`. With null it goes by bounds alone, and
  /// counts no work.
  RowWalker(const Tiling& tiling, std::atomic<std::int64_t>* budget);

  /// The verdicts of the tiles that are computed, by column.
  std::map<std::int64_t, Verdict> walk(std::int64_t row);
  /// Of all rows so far.
  [[nodiscard]] const TileWork& work() const { return work_; }

 private:
  struct Findings {
    Verdict by_table;
    std::int64_t visible_pairs;
  };

  Verdict visit(const Box& tile, bool is_full_block);
  Findings look_up(const Box& tile);
  const Residual::Cell& cell_at(int q, int kv);
  /// `box` lies within `cell`; null stands for a residual that hides nothing.
  [[nodiscard]] std::int64_t count_visible(const Box& box, const Residual::Cell* cell) const;

  const Tiling& tiling_;
  std::atomic<std::int64_t>* budget_;
  std::optional<ConservativeClassifier> without_values_;
  std::optional<Residual> residual_;
  BandLimits band_{};
  BandLimits table_band_{};
  std::map<std::pair<int, int>, Residual::Cell> cells_;  ///< of the current row
  TileWork work_;
};

}  // namespace flashjit::detail
