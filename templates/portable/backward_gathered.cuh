// The whole backward pass where each query has a list of its own. A work item is some heads of one
// query: it sums their dQ, and adds each step's dK and dV to those of the keys that it gathered.
#pragma once

#include "common/key_sums.cuh"
#include "portable/gather.cuh"
#include "portable/gradient.cuh"

namespace fj {

class Backward {
  using Stage = KeysAndValues<Config::kValuesInKeys>;

 public:
  struct Storage {
    TilePair<kTileRows> queries;
    Stage stages[Config::kStages];
    Tile<kTileRows, kTileColumns> weights, ds;
    Schedule schedule;
  };

  FJ_DEVICE Backward(const BackwardParameters& p, const Bindings& bindings, Storage& shared)
      : p_(p), bindings_(bindings), shared_(shared) {}

  FJ_DEVICE void start() {
    shared_.queries.fetch_queries(p_, shared_.schedule[0]);
    fetch_keys(0);
  }
  FJ_DEVICE void landed(u32) {}

  FJ_DEVICE void compute(u32 n, bool is_first, bool is_last) {
    const Step& step = shared_.schedule[n];
    if (Config::kStages > 1) fetch_keys(n + 1);
    if (warp_index() < kRowGroups * Config::kScoreGroups) write_score_gradient(n, is_first);
    sync_block();
    dq_.add(LeftRows(shared_.ds, dq_.row()), stage(n).k);
    if (Config::kStages == 1) {
      sync_block();
      fetch_keys(n + 1);
    }
    add_key_gradients(step);
    if (!is_last) return;
    sync_block();
    shared_.queries.fetch_queries(p_, shared_.schedule[n + 1]);
    commit_copies();
    dq_.store(p_.dq, step, p_.walk.problem.scale, p_.add_dq, packed_heads(p_.walk));
  }

 private:
  // A warp finds 16 keys' gradients for so many columns at a time.
  static constexpr int kColumnsAtOnce = 64;
  using Piece = float[1][kColumnsAtOnce / 2];

  // Those of a tile, which may end before they do.
  template <class TileType>
  struct SomeColumns : RightColumns<TileType> {
    FJ_DEVICE SomeColumns(const TileType& tile, int first)
        : RightColumns<TileType>(tile, 0, first), left(TileType::kWidth - first) {}
    FJ_DEVICE bool has(int block) const {
      return TileType::kWidth % kColumnsAtOnce == 0 || 16 * block < left;
    }
    int left;
  };

  FJ_DEVICE Stage& stage(u32 n) const { return shared_.stages[n % Config::kStages]; }
  FJ_DEVICE ThreadRows rows(int m_tile) const { return score_rows(m_tile, packed_heads(p_.walk)); }

  FJ_DEVICE void fetch_keys(u32 n) {
    gather(stage(n), p_, bindings_, shared_.schedule, n);
    commit_copies();
  }

  FJ_DEVICE void write_score_gradient(u32 n, bool is_first) {
    const Step& step = shared_.schedule[n];
    FJ_UNROLL
    for (int m_tile = 0; is_first && m_tile < kMTiles; ++m_tile) {
      statistics_[m_tile] = RowStatistics(p_, step, rows(m_tile));
      statistics_[m_tile].settle();
    }
    auto& k = stage(n).k;
    auto& v = stage(n).values();
    const struct {
      decltype(k) head;
      decltype(v) value;
    } keys{k, v};
    ScoreOperand weights;
    ScoreOperand ds;
    find_score_gradient(
        weights, ds, p_, bindings_, step, shared_.queries, keys,
        [&](int m_tile) { return statistics_[m_tile]; }, [] {},
        [&](int m_tile, const GradientTerms& terms) {
          CarriedSums none;
          InputGradients(p_, bindings_, step, rows(m_tile), terms).deliver(none, false);
        });
    write_operand(shared_.weights, warp_row(), warp_column(), weights);
    write_operand(shared_.ds, warp_row(), warp_column(), ds);
  }

  FJ_DEVICE void add_key_gradients(const Step& step) const {
    const Problem& problem = p_.walk.problem;
    const auto add = [&](Piece& sums, const auto& left, const auto& right, float factor, int key,
                         int column) {
      Piece product = {};
      multiply<kTileRows>(product, LeftColumns(left, key), SomeColumns(right, column));
      FJ_UNROLL
      for (int i = 0; i < kColumnsAtOnce / 2; ++i) sums[0][i] += product[0][i] * factor;
    };
    const auto add_dv = [&](Piece& sums, int key, int column) {
      add(sums, shared_.weights, shared_.queries.value, value_gradient_factor(problem), key,
          column);
    };
    for_each_piece<Config::kHeadDim>(p_.dk, step, [&](Piece& sums, int key, int column) {
      add(sums, shared_.ds, shared_.queries.head, problem.scale, key, column);
      if (Config::kValuesInKeys && column < Config::kValueDim) add_dv(sums, key, column);
    });
    if (!Config::kValuesInKeys) for_each_piece<Config::kValueDim>(p_.dv, step, add_dv);
  }

  // The warps take the pieces in turn, and add what find(sums, key, column) gives for each.
  template <int Width>
  FJ_DEVICE void for_each_piece(const Rows& tensor, const Step& step, auto find) const {
    constexpr u32 kKeyTiles = kTileColumns / 16;
    constexpr u32 kPieces = round_up(Width, kColumnsAtOnce) / kColumnsAtOnce * kKeyTiles;
    FJ_NO_UNROLL
    for (u32 piece = warp_index(); piece < kPieces; piece += Config::kWarps) {
      const int key = piece % kKeyTiles * 16;
      const int column = piece / kKeyTiles * kColumnsAtOnce;
      Piece sums = {};
      find(sums, key, column);
      KeySums(p_.walk.problem, tensor, step, key + lane_bits() / 4).add<Width>(column, sums[0]);
    }
  }

  const BackwardParameters& p_;
  const Bindings& bindings_;
  Storage& shared_;
  RowStatistics statistics_[kMTiles] = {};
  Share<kTileRows, Config::kHeadDim, Config::kWarps / Config::kColumnGroups, Config::kColumnGroups>
      dq_;
};

}  // namespace fj
