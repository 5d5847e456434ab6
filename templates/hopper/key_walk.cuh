// What the backward kernels that hold a tile of keys share: their buffers and the loading warp.
// A work item walks the queries of one or more heads, and works on transposed scores, so that P and
// dS feed dV and dK from registers.
#pragma once

#include "common/score_gradient.cuh"
#include "hopper/tile.cuh"

namespace fj {

// The origins of a step's queries, which are its columns here, and then their deltas. They lie in
// fours, as a consumer's lane wants them: two neighbours from each of two groups of 8 columns.
struct StepStatistics {
  static constexpr int kFoursEach = kTileColumns / 4;
  static constexpr int kFoursPerLane = 2 * kFoursEach / kWarpThreads;
  Floats4 fours[2 * kFoursEach];

  FJ_DEVICE Floats4 origins(int four) const { return fours[four * 4 + lane_index() % 4]; }
  FJ_DEVICE Floats4 deltas(int four) const { return origins(four + kFoursEach / 4); }
};

// A lane's share of a step's statistics on their way to shared memory. They start at any row, which
// TMA could not do. Half of the warp carries the origins, and half the deltas.
class StatisticsInFlight {
 public:
  FJ_DEVICE StatisticsInFlight(const HopperBackward& p, int batch, int head, TileSide queries) {
    const u32 lane = opaque(lane_index());
    const Rows& source = lane < kHalf ? p.lse.rounded : p.delta;
    const int first = (Config::kGathersQueries ? 0 : lane % kHalf / 4 * 16) + lane % 4 * 2;
    const float* number = row_of<float>(source, batch, queries.row + first, head);
    FJ_UNROLL
    for (int i = 0; i < 4 * StepStatistics::kFoursPerLane; ++i) {
      const int column = i / 4 * 64 + Layout::column_at(i % 4);
      fours_[i / 4].at[i % 4] =
          first + column < queries.loaded ? number[column * source.row_stride] : 0;
    }
  }

  // With gathered queries, of which each lane has one.
  FJ_DEVICE static StatisticsInFlight gathered(const HopperBackward& p, const Step& step) {
    const int query = lane_index() % kHalf / 4;
    return {p, step.batch_entry, gathered_row(step, query), gathered_heads(step, query)};
  }

  // True if any origin is large.
  FJ_DEVICE bool land(StepStatistics& target) {
    const u32 lane = opaque(lane_index());
    float most = 0;
    for_each([&](float x) { most = fmaxf(most, fabsf(x)); });
    bool has_large = false;
    // Most steps have no log-sum-exp that is large or infinite, and need far fewer instructions.
    if (any_lane((lane < kHalf) & (most >= large_lse(Config::kWeightType)))) {
      for_each([&](float& x) {
        has_large |= is_large(x);
        x = lane < kHalf ? weight_origin(x) : x;
      });
      has_large = any_lane(has_large & (lane < kHalf));
    } else if (Config::kFoldsExponent) {
      for_each([&](float& x) { x = exact_multiply(x, lane < kHalf ? kLog2E : 1); });
    }
    FJ_UNROLL
    for (int i = 0; i < StepStatistics::kFoursPerLane; ++i)
      target.fours[lane / kHalf * StepStatistics::kFoursEach + i * kHalf + lane % kHalf] =
          fours_[i];
    return has_large;
  }

 private:
  static constexpr int kHalf = kWarpThreads / 2;

  FJ_DEVICE void for_each(auto visit) {
    FJ_UNROLL
    for (int i = 0; i < 4 * StepStatistics::kFoursPerLane; ++i) visit(fours_[i / 4].at[i % 4]);
  }

  Floats4 fours_[StepStatistics::kFoursPerLane];
};

// Reads the first few ahead, as shared memory answers slowly while the tensor cores run.
class ColumnStatistics {
 public:
  FJ_DEVICE ColumnStatistics(const StepStatistics& shared, const Step& step)
      : shared_(shared), has_large_((step.flags & Step::kHasLargeLse) != 0) {
    FJ_UNROLL
    for (int four = 0; four < kAhead; ++four) origins_[four] = shared.origins(four);
  }
  FJ_DEVICE void fetch_deltas() {
    FJ_UNROLL
    for (int four = 0; four < kAhead; ++four) deltas_[four] = shared_.deltas(four);
  }

  FJ_DEVICE bool has_large() const { return has_large_; }
  FJ_DEVICE float origin(int i) const {
    const int four = Layout::place_of(i) / 4;
    return (four < kAhead ? origins_[four] : shared_.origins(four)).at[Layout::place_of(i) % 4];
  }
  FJ_DEVICE float delta(int i) const {
    const int four = Layout::place_of(i) / 4;
    return (four < kAhead ? deltas_[four] : shared_.deltas(four)).at[Layout::place_of(i) % 4];
  }

 private:
  // As many as there are registers for.
  static constexpr int kAhead =
      !Variant::kHasScore && !Variant::kHasResidual && kTileColumns == 64 ? 2 : 1;

  const StepStatistics& shared_;
  bool has_large_;
  Floats4 origins_[kAhead];
  Floats4 deltas_[kAhead];
};

struct KeyWalkTiles {
  Tile<Config::kTileKeys, Config::kHeadDim> k[Config::kHeldKeyStages];
  Tile<Config::kTileKeys, Config::kValueDim> v[Config::kItemStages];
  Tile<Config::kTileQueries, Config::kHeadDim> q[Config::kStages];
  Tile<Config::kTileQueries, Config::kValueDim> dout[Config::kValueStages];
};

// `Exchange` holds the tiles through which the consumers pass results; tiles must come first.
template <class Exchange>
struct KeyWalkStorage : KeyWalkTiles {
  Exchange exchange;
  StepStatistics statistics[Config::kStages];  // arrive with q
  Schedule schedule;
  Ring<Config::kHeldKeyStages> k_ring;
  Ring<Config::kItemStages> v_ring;
  Ring<Config::kStages> q_ring;
  Ring<Config::kValueStages> dout_ring;

  FJ_DEVICE void init_loads(int groups_using_k, int groups_using_v) {
    k_ring.init(1, groups_using_k * kGroupWarps);
    v_ring.init(1, groups_using_v * kGroupWarps);
    q_ring.init(2, Config::kConsumers * kGroupWarps);
    dout_ring.init(1, Config::kConsumers * kGroupWarps);
  }

  // False after the block's last item.
  FJ_DEVICE bool item_begins_at(u32 n) {
    q_ring.wait(n);
    return (schedule.steps[n].flags & Step::kEnd) == 0;
  }

  // Waits for step n, unless there is no bias.
  FJ_DEVICE void fetch_bias_of(u32 n, const Walk& walk, const Bindings& bindings,
                               const ThreadRows& rows) {
    if (BiasTile::kExists && item_begins_at(n)) fetch_bias(walk, schedule.steps[n], bindings, rows);
  }

  FJ_DEVICE void load(const HopperBackward& p) {
    for (u32 n = 0, item = 0;; ++n) {
      const Step& step = schedule.steps.wait(n);
      const u32 flags = step.flags;
      const int batch = step.batch_entry;
      const int head = step.head;
      const TileSide queries = step.columns;
      const bool is_first = (flags & Step::kFirst) != 0;
      StatisticsInFlight numbers = Config::kGathersQueries
                                       ? StatisticsInFlight::gathered(p, step)
                                       : StatisticsInFlight(p, batch, head, queries);
      const auto load_queries = [&](auto& tile, const TensorMap& map, const Rows& tensor,
                                    Barrier& full) {
        if (Config::kGathersQueries) return gather_queries(tile, map, tensor, step, full);
        tile.load(map, tensor, batch, head, queries, full);
      };
      if (Config::kItemStages == 1 && is_first && elect_one()) {
        k[0].prefetch(p.k_map, p.k, batch, step.kv_head, step.rows);
        v[0].prefetch(p.v_map, p.v, batch, step.kv_head, step.rows);
      }
      Barrier& q_full = q_ring.acquire(n);
      if (elect_one()) {
        load_queries(q[n % Config::kStages], p.q_map, p.q, q_full);
        if ((flags & Step::kEnd) == 0) {
          load_queries(dout[n % Config::kValueStages], p.dout_map, p.dout, dout_ring.acquire(n));
        }
      }
      if (numbers.land(statistics[n % Config::kStages]) && elect_one()) {
        schedule.steps.add_flags(n, Step::kHasLargeLse);
      }
      q_ring.arrive_as_warp(q_full);
      if ((flags & Step::kEnd) != 0) return;
      if (elect_one()) {
        if (is_first) load_keys(p, step, item);
        schedule.steps.mark_loaded(n);
      }
      item += is_first ? 1 : 0;
    }
  }

 private:
  FJ_DEVICE static void gather_queries(auto& tile, const TensorMap& map, const Rows& tensor,
                                       const Step& step, Barrier& full) {
    full.arrive_expecting(sizeof(tile));
    FJ_NO_UNROLL
    for (int query = 0; query < kQueriesInStep; ++query) {
      tile.load_box(query * kHeadsOfQuery, map,
                    box_of_query<Config::kScoreType>(tensor, step, query), full);
    }
  }

  FJ_DEVICE void load_keys(const HopperBackward& p, const Step& step, u32 item) {
    k[item % Config::kHeldKeyStages].load(p.k_map, p.k, step.batch_entry, step.kv_head, step.rows,
                                          k_ring.acquire(item));
    v[item % Config::kItemStages].load(p.v_map, p.v, step.batch_entry, step.kv_head, step.rows,
                                       v_ring.acquire(item));
  }
};

}  // namespace fj
