// The split form's dQ. As in the forward pass, a work item is a tile of queries that walks the
// keys.
#pragma once

#include "portable/gradient.cuh"

namespace fj {

class BackwardDq {
 public:
  struct Storage {
    TilePair<kTileRows> queries;
    TilePair<kTileColumns> keys[Config::kStages];
    Schedule schedule;
  };

  FJ_DEVICE BackwardDq(const BackwardParameters& p, const Bindings& bindings, Storage& shared)
      : p_(p), bindings_(bindings), shared_(shared) {}

  FJ_DEVICE void start() {
    shared_.queries.fetch_queries(p_, shared_.schedule[0]);
    fetch_keys(0);
  }
  FJ_DEVICE void landed(u32) {}

  FJ_DEVICE void compute(u32 n, bool is_first, bool is_last) {
    const Step& step = shared_.schedule[n];
    const auto& keys = shared_.keys[n % Config::kStages];
    FJ_UNROLL
    for (int m_tile = 0; is_first && m_tile < kMTiles; ++m_tile) {
      statistics_[m_tile] = RowStatistics(p_, step, score_rows(m_tile));
      statistics_[m_tile].settle();
    }
    ScoreOperand weights;
    ScoreOperand ds;
    find_score_gradient(
        weights, ds, p_, bindings_, step, shared_.queries, keys,
        [&](int m_tile) { return statistics_[m_tile]; }, [&] { fetch_keys(n + 1); },
        [&](int m_tile, const GradientTerms& terms) {
          CarriedSums unused;
          InputGradients(p_, bindings_, step, score_rows(m_tile), terms).deliver(unused, false);
        });
    dq_.add(in_registers(ds), keys.head);
    if (Config::kStages == 1 || is_last) sync_block();
    if (Config::kStages == 1) fetch_keys(n + 1);
    if (!is_last) return;
    shared_.queries.fetch_queries(p_, shared_.schedule[n + 1]);
    commit_copies();
    dq_.store(p_.dq, step, p_.walk.problem.scale, p_.add_dq);
  }

 private:
  FJ_DEVICE void fetch_keys(u32 n) {
    shared_.keys[n % Config::kStages].fetch_keys(p_, shared_.schedule[n]);
    commit_copies();
  }

  const BackwardParameters& p_;
  const Bindings& bindings_;
  Storage& shared_;
  RowStatistics statistics_[kMTiles] = {};
  Share<kTileRows, Config::kHeadDim, kRowGroups, Config::kColumnGroups> dq_;
};

}  // namespace fj
