// The forward pass. A work item is a tile of queries, which walks the keys.
//
// All of a block's steps form one pipeline, across its items: while step n's scores are computed
// and exponentiated, step n - 1's weights meet their values, even if that finishes another item.
// So the loop has no prologue: the first step multiplies zeros, and a blank step ends the last
// item.
#pragma once

#include "common/softmax.cuh"
#include "hopper/tile.cuh"

namespace fj {

struct Forward {
  using QueryTile = Tile<kGroupRows, Config::kHeadDim>;
  using KeyTile = Tile<Config::kTileKeys, Config::kHeadDim>;
  using ValueTile = Tile<Config::kTileKeys, Config::kValueDim>;

  struct Storage {
    QueryTile q[Config::kConsumers][Config::kItemStages];
    KeyTile k[Config::kStages];
    ValueTile v[Config::kValueStages];  // filling n holds step n - 1's
    Schedule schedule;
    Ring<Config::kItemStages> q_ring[Config::kConsumers];
    Ring<Config::kStages> k_ring;
    Ring<Config::kValueStages> v_ring;

    FJ_DEVICE void init() {
      for (auto& ring : q_ring) ring.init(1, kGroupWarps);
      k_ring.init(1, Config::kConsumers * kGroupWarps);
      v_ring.init(1, Config::kConsumers * kGroupWarps);
    }
  };

  FJ_DEVICE static void load(const ForwardParameters& p, Storage& shared) {
    if (!elect_one()) return;
    prefetch_map(p.q_map);
    prefetch_map(p.k_map);
    StepQueue& steps = shared.schedule.steps;
    shared.v[0].load(p.v_map, p.v, 0, 0, {}, shared.v_ring.acquire(0));
    for (u32 n = 0, item = 0;; ++n) {
      const Step& step = steps.wait(n);
      const u32 flags = step.flags;
      if (kQueriesComeLate && (flags & Step::kFirst) != 0) prefetch_queries(p, step);
      shared.k[n % Config::kStages].load(p.k_map, p.k, step.batch_entry, step.kv_head, step.columns,
                                         shared.k_ring.acquire(n));
      if (n > 0) {
        const Step& last = steps[n - 1];
        shared.v[n % Config::kValueStages].load(p.v_map, p.v, last.batch_entry, last.kv_head,
                                                last.columns, shared.v_ring.acquire(n));
      }
      if ((flags & Step::kFirst) != 0) load_queries(p, shared, step, item++);
      if ((flags & Step::kEnd) != 0) return;
      steps.mark_loaded(n);
    }
  }

  FJ_DEVICE static void consume(const ForwardParameters& p, const Bindings& bindings,
                                Storage& shared, int group) {
    const Problem& problem = p.walk.problem;
    const StepQueue& steps = shared.schedule.steps;
    const int tile_row = group * kGroupRows + first_row();
    const Turns turns(group);
    float out[accumulators(Config::kValueDim)] = {};
    u32 weights[kScores / 2] = {};
    u32 queries[accumulators(Config::kHeadDim) / 2] = {};
    Softmax softmax(problem.scale);
    bool is_first = true;
    bool was_first = true;
    bool keys_are_in = false;
    bool needs_peaks = true;

    for (u32 n = 0, item = ~0U;; ++n) {
      shared.k_ring.wait(n, keys_are_in);
      if (FJ_RARELY(is_first)) {
        shared.q_ring[group].wait(++item);
        if (Config::kQueriesInRegisters) shared.q[group][item % Config::kItemStages].read(queries);
      }
      const u32 flags = steps[n].flags;
      const ScorePlaces places(steps[n], bindings, tile_row);
      const bool values_are_in = shared.v_ring.is_full(n);

      float scores[kScores];
      const AlongColumns keys(shared.k[n % Config::kStages]);
      turns.take();
      if constexpr (Config::kQueriesInRegisters) {
        pin(queries);
        multiply(scores, queries, keys, false);
      } else {
        multiply(scores, AlongColumns(shared.q[group][item % Config::kItemStages]), keys, false);
      }
      if (Config::kX & 1) turns.pass();
      shared.v_ring.wait(n, values_are_in);
      pin(out);
      pin(weights);
      multiply(out, weights, DownRows(shared.v[n % Config::kValueStages]), !was_first);
      if (!(Config::kX & 1)) turns.pass();

      await_products<1>(scores);
      shared.k_ring.release(n);
      shared.q_ring[group].release_if(
          (flags & (Config::kQueriesInRegisters ? Step::kFirst : Step::kLast)) != 0, item);
      finish_scores(scores, places, flags, problem.scale);

      // Looking for the peaks costs a quarter of the softmax, and rarely changes anything. So we
      // may go without, and repeat the step's weights if their sums show that it would have.
      Softmax::Pair sums;
      for (bool is_repeat = false;; is_repeat = needs_peaks = true) {
        if (!Config::kGuessPeaks || FJ_RARELY(needs_peaks)) {
          const Softmax::Pair peaks = Softmax::peaks(scores);
          if (FJ_RARELY(is_first | softmax.is_outgrown_by(peaks))) {
            await_products<0>(out, weights);
            if (is_first) {
              if (n > 0) store_output(p, destination_of(steps[n - 1], tile_row), out, softmax);
              if ((flags & Step::kEnd) != 0) return;
              softmax.restart();
            }
            const Softmax::Pair shrink = softmax.raise_anchors(peaks);
            if (!is_first) scale_rows(out, shrink.at);
            if (Config::kGuessPeaks) needs_peaks = softmax.lacks_anchor();
          }
        }
        await_products<0>(out, weights);
        shared.v_ring.release_if(!is_repeat, n);
        keys_are_in = shared.k_ring.is_full(n + 1);
        sums = softmax.weigh(weights, scores,
                             [&](int i) { return places.survives_dropout(problem, i); });
        if (!Config::kGuessPeaks || !FJ_RARELY(Softmax::overflows(sums) & !is_repeat)) break;
      }
      softmax.add(sums);
      was_first = is_first;
      is_first = (flags & Step::kLast) != 0;
      needs_peaks |= is_first;
    }
  }

 private:
  // Their only buffer is then in use until the step before.
  static constexpr bool kQueriesComeLate = Config::kItemStages == 1 && !Config::kQueriesInRegisters;

  FJ_DEVICE static void prefetch_queries(const ForwardParameters& p, const Step& step) {
    FJ_NO_UNROLL
    for (int group = 0; group < Config::kConsumers; ++group) {
      const TileSide rows = group_rows(step, group);
      QueryTile::prefetch(p.q_map, p.q, step.batch_entry, step.head, rows);
    }
  }

  FJ_DEVICE static void load_queries(const ForwardParameters& p, Storage& shared, const Step& step,
                                     u32 item) {
    FJ_NO_UNROLL
    for (int group = 0; group < Config::kConsumers; ++group) {
      const TileSide rows = group_rows(step, group);
      shared.q[group][item % Config::kItemStages].load(p.q_map, p.q, step.batch_entry, step.head,
                                                       rows, shared.q_ring[group].acquire(item));
    }
  }
};

}  // namespace fj
