// dK, dV and, if fused, dQ. A work item is a tile of keys, which walks the queries of one or more
// heads and works on transposed scores.
//
// If each warp has whole rows of both the scores and the results, P and dS feed dV and dK from
// registers. Otherwise they go through shared memory, and each product is divided as suits it:
// squarer shares read less, and wide heads leave a warp too few registers for whole rows.
#pragma once

#include "portable/dq_sum.cuh"

namespace fj {

// Of a step's queries, which are its columns here.
struct StepStatistics {
  Floats2 origins[kTileColumns / 2];
  Floats2 deltas[kTileColumns / 2];

  FJ_DEVICE void fetch(const BackwardParameters& p, const Step& step) {
    for_own_queries([&](int i) {
      const auto copy = [&](const Floats2* target, const Rows& source) {
        copy_async<4>(shared_address(target) + 4 * i,
                      row_of<float>(source, step.batch_entry, step.columns.row + i, step.head),
                      i < step.columns.loaded);
      };
      copy(origins, p.lse.rounded);
      copy(deltas, p.delta);
    });
  }

  // What has landed in `origins` are log-sum-exps.
  FJ_DEVICE void convert() {
    for_own_queries([&](int i) {
      float& number = origins[i / 2].at[i % 2];
      number = weight_origin(number);
    });
  }

 private:
  template <class Visit>
  FJ_DEVICE static void for_own_queries(Visit visit) {
    FJ_UNROLL
    for (int first = 0; first < kTileColumns; first += kThreads) {
      // From the last thread down, as the first warp has the schedule to keep.
      const u32 i = first + kThreads - 1 - thread_index();
      if (i < kTileColumns) visit(i);
    }
  }
};

class ColumnStatistics {
 public:
  FJ_DEVICE explicit ColumnStatistics(const StepStatistics& shared)
      : shared_(shared), first_(warp_column() / 2 + lane_bits() % 4) {}

  FJ_DEVICE bool has_large() const {
    bool found = false;
    FJ_UNROLL
    for (int first = 0; first < kTileColumns / 2; first += kWarpThreads) {
      const Floats2 pair = shared_.origins[least(first + lane_index(), kTileColumns / 2 - 1)];
      found |= is_large_origin(pair.at[0]) | is_large_origin(pair.at[1]);
    }
    return any_lane(found);
  }
  FJ_DEVICE void fetch_deltas() {}
  FJ_DEVICE float origin(int i) const { return pick(shared_.origins, i); }
  FJ_DEVICE float delta(int i) const { return pick(shared_.deltas, i); }

 private:
  FJ_DEVICE float pick(const Floats2* pairs, int i) const {
    const Floats2 pair = pairs[first_ + i / 4 * 4];
    return pair.at[i % 2];
  }

  const StepStatistics& shared_;
  const u32 first_;
};

class Backward {
  static constexpr bool kExchanges = Config::kExchangesScores;
  static constexpr int kScoreTiles = kExchanges ? 2 : Config::kFused ? 1 : 0;
  using ScoreTile = Tile<kTileRows, kTileColumns>;
  template <int Width>
  using Result =
      Share<kTileRows, Width, Config::kWarps / Config::kColumnGroups, Config::kColumnGroups>;

 public:
  struct Storage {
    TilePair<kTileRows> keys;
    TilePair<kTileColumns> queries[Config::kStages];
    char score_tiles[kScoreTiles > 0 ? kScoreTiles * sizeof(ScoreTile) : kLineBytes];
    StepStatistics statistics[Config::kStages];
    Schedule schedule;
  };

  FJ_DEVICE Backward(const BackwardParameters& p, const Bindings& bindings, Storage& shared)
      : p_(p), bindings_(bindings), shared_(shared) {}

  FJ_DEVICE void start() {
    shared_.keys.fetch_keys(p_, shared_.schedule[0]);
    fetch_queries(0);
  }
  FJ_DEVICE void landed(u32 n) { shared_.statistics[n % Config::kStages].convert(); }

  FJ_DEVICE void compute(u32 n, bool /*is_first*/, bool is_last) {
    const Step& step = shared_.schedule[n];
    add_key_gradients(n, is_last || shared_.schedule[n + 1].head != step.head);
    if (Config::kStages == 1 || (Config::kFused && !kExchanges)) sync_block();
    if (Config::kStages == 1) fetch_queries(n + 1);
    if constexpr (Config::kFused) add_dq(p_, step, ds_tile(), shared_.keys.head);
    if (!is_last) return;
    sync_block();
    shared_.keys.fetch_keys(p_, shared_.schedule[n + 1]);
    commit_copies();
    const Problem& problem = p_.walk.problem;
    dk_.store(p_.dk, step, problem.scale, p_.add_dkv);
    dv_.store(p_.dv, step, value_gradient_factor(problem), p_.add_dkv);
  }

 private:
  FJ_DEVICE ScoreTile& ds_tile() const {
    return *reinterpret_cast<ScoreTile*>(shared_.score_tiles);
  }
  FJ_DEVICE ScoreTile& weight_tile() const { return (&ds_tile())[1]; }

  FJ_DEVICE void fetch_queries(u32 n) {
    const Step& step = shared_.schedule[n];
    shared_.queries[n % Config::kStages].fetch_queries(p_, step);
    shared_.statistics[n % Config::kStages].fetch(p_, step);
    commit_copies();
  }

  FJ_DEVICE void add_key_gradients(u32 n, bool ends_head) {
    constexpr int kScoringWarps = kRowGroups * Config::kScoreGroups;
    const auto& queries = shared_.queries[n % Config::kStages];
    ScoreOperand weights;
    ScoreOperand ds;
    if (kScoringWarps == Config::kWarps || warp_index() < kScoringWarps) {
      const ColumnStatistics statistics(shared_.statistics[n % Config::kStages]);
      find_score_gradient(
          weights, ds, p_, bindings_, shared_.schedule[n], shared_.keys, queries,
          [&](int) { return statistics; }, [&] { fetch_queries(n + 1); },
          [&](int m_tile, const GradientTerms& terms) {
            InputGradients(p_, bindings_, shared_.schedule[n], score_rows(m_tile), terms)
                .deliver(carried_, ends_head && m_tile + 1 == kMTiles);
          });
      if (kExchanges) write_operand(weight_tile(), warp_row(), warp_column(), weights);
      if (kScoreTiles > 0) write_operand(ds_tile(), warp_row(), warp_column(), ds);
    } else if (Config::kStages > 1) {
      fetch_queries(n + 1);
    }
    if (kExchanges) {
      sync_block();
      dv_.add(LeftRows(weight_tile(), dv_.row()), queries.value);
      dk_.add(LeftRows(ds_tile(), dk_.row()), queries.head);
    } else {
      dv_.add(in_registers(weights), queries.value);
      dk_.add(in_registers(ds), queries.head);
    }
  }

  const BackwardParameters& p_;
  const Bindings& bindings_;
  Storage& shared_;
  Result<Config::kHeadDim> dk_;
  Result<Config::kValueDim> dv_;
  CarriedSums carried_;
};

}  // namespace fj
