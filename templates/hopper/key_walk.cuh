// What the backward kernels that hold a tile of keys share: their buffers and the loading warp.
// A work item walks the queries of one or more heads, and works on transposed scores, so that P and
// dS feed dV and dK from registers.
#pragma once

#include "common/score_gradient.cuh"
#include "hopper/tile.cuh"

namespace fj {

// A number for each of a step's queries, which are its columns here. Each lane's lie in fours.
struct ColumnValues {
  Floats4 fours[kTileColumns / 4];

  FJ_DEVICE float& of_column(u32 c) { return fours[c / 16 * 4 + c % 8 / 2].at[c / 8 % 2 * 2 + c % 2]; }
  FJ_DEVICE float of_score(int i) const {
    const Floats4 four = fours[place_of(i) / 4 * 4 + lane_index() % 4];
    return four.at[place_of(i) % 4];
  }
};

struct ColumnStatistics {
  ColumnValues origins;
  ColumnValues deltas;

  FJ_DEVICE float origin(int i) const { return origins.of_score(i); }
  FJ_DEVICE float delta(int i) const { return deltas.of_score(i); }
};

// dS', with a row for each key.
using GradientTile = Tile<Config::kTileKeys, Config::kTileQueries>;

struct KeyWalkTiles {
  Tile<Config::kTileKeys, Config::kHeadDim> k[Config::kItemStages];
  Tile<Config::kTileKeys, Config::kValueDim> v[Config::kItemStages];
  Tile<Config::kTileQueries, Config::kHeadDim> q[Config::kStages];
  Tile<Config::kTileQueries, Config::kValueDim> dout[Config::kValueStages];
};

// `Exchange` holds the tiles through which the consumers pass results; tiles must come first.
template <class Exchange>
struct KeyWalkStorage : KeyWalkTiles, Exchange {
  ColumnStatistics statistics[Config::kStages];  // arrive with q
  Schedule schedule;
  Ring<Config::kItemStages> k_ring;
  Ring<Config::kItemStages> v_ring;
  Ring<Config::kStages> q_ring;
  Ring<Config::kValueStages> dout_ring;

  FJ_DEVICE void init_loads(int groups_using_v) {
    k_ring.init(1, Config::kConsumers * kGroupWarps);
    v_ring.init(1, groups_using_v * kGroupWarps);
    q_ring.init(1, Config::kConsumers * kGroupWarps);
    dout_ring.init(1, Config::kConsumers * kGroupWarps);
  }

  // False after the block's last item.
  FJ_DEVICE bool item_begins_at(u32 n) {
    q_ring.wait(n);
    return (schedule.steps[n].flags & Step::kEnd) == 0;
  }

  FJ_DEVICE void load(const BackwardParameters& p) {
    for (u32 n = 0, item = 0;; ++n) {
      const Step& step = schedule.steps.wait(n);
      const bool is_first = (step.flags & Step::kFirst) != 0;
      if (Config::kItemStages == 1 && is_first && elect_one()) {
        k[0].prefetch(p.k_map, p.k, step.batch_entry, step.kv_head, step.rows);
        v[0].prefetch(p.v_map, p.v, step.batch_entry, step.kv_head, step.rows);
      }
      load_queries(p, step, n);
      if ((step.flags & Step::kEnd) != 0) return;
      if (elect_one()) {
        dout[n % Config::kValueStages].load(p.dout_map, p.dout, step.batch_entry, step.head,
                                            step.columns, dout_ring.acquire(n));
        if (is_first) {
          v[item % Config::kItemStages].load(p.v_map, p.v, step.batch_entry, step.kv_head,
                                             step.rows, v_ring.acquire(item));
          k[item % Config::kItemStages].load(p.k_map, p.k, step.batch_entry, step.kv_head,
                                             step.rows, k_ring.acquire(item));
        }
        schedule.steps.mark_loaded(n);
      }
      sync_warp();
      item += is_first ? 1 : 0;
    }
  }

 private:
  // The statistics start at any row, which the copy engine could not do, so the lanes carry them.
  FJ_DEVICE void load_queries(const BackwardParameters& p, const Step& step, u32 n) {
    constexpr int kPerLane = kTileColumns / kWarpThreads;
    const int first = step.columns.row + lane_index();
    const float* lse = row_of<float>(p.lse, step.batch_entry, first, step.head);
    const float* delta = row_of<float>(p.delta, step.batch_entry, first, step.head);
    float lses[kPerLane];
    float deltas[kPerLane];
    FJ_UNROLL
    for (int i = 0; i < kPerLane; ++i) {
      const bool exists = i * kWarpThreads + lane_index() < step.columns.loaded;
      lses[i] = exists ? lse[i * kWarpThreads * p.lse.row_stride] : -infinity();
      deltas[i] = exists ? delta[i * kWarpThreads * p.delta.row_stride] : 0;
    }
    Barrier& full = q_ring.acquire(n);
    ColumnStatistics& target = statistics[n % Config::kStages];
    FJ_UNROLL
    for (int i = 0; i < kPerLane; ++i) {
      const u32 column = i * kWarpThreads + lane_index();
      target.origins.of_column(column) = weight_origin(lses[i]);
      target.deltas.of_column(column) = deltas[i];
    }
    sync_warp();
    if (elect_one()) {
      q[n % Config::kStages].load(p.q_map, p.q, step.batch_entry, step.head, step.columns, full);
    }
  }
};

FJ_DEVICE float value_gradient_factor(const Problem& problem) {
  return Config::kDropout ? problem.dropout.keep_scale : 1;
}

}  // namespace fj
