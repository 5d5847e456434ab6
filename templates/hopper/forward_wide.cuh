// The forward pass and decoding for values wider than 256, of which each of two consumers sums
// half. The first finds the scores, and hands P to the second. That one has time left, and widens
// the tiles if they are fp8.
//
// Where V is the front of K, a tile takes a third of shared memory. So a step's P V follows its Q
// K' at once, and the columns come in two parts, each of which is refilled as soon as it has been
// summed.
#pragma once

#include "common/epilogue.cuh"
#include "common/max_score.cuh"
#include "hopper/forward_storage.cuh"

namespace fj {

// What a step leaves for P V.
struct StepWeights {
  u32 p[kScores / 2];
  PerRow<float> shrink;  // of O so far
  MergedRows result;     // in an item's last step
};

// Each thread of the first consumer hands its own to the same thread of the second.
class WeightsExchange {
 public:
  FJ_DEVICE void give(const StepWeights& own, u32 n, bool is_last) {
    if (n > 0) named_sync(kFree, 2 * kGroupThreads);
    FJ_UNROLL
    for (int i = 0; i < kScores / 2; i += 4)
      p_[i / 4][thread()] = {own.p[i], own.p[i + 1], own.p[i + 2], own.p[i + 3]};
    if (thread() % Layout::kLanesInRow == 0) {
      shrinks_[thread() / Layout::kLanesInRow] = own.shrink;
      if (is_last && !kResultsFollow) result() = own.result;
    }
    named_arrive(kFull, 2 * kGroupThreads);
    if (!kResultsFollow || !is_last) return;
    named_sync(kFree, 2 * kGroupThreads);
    if (thread() % Layout::kLanesInRow == 0) result() = own.result;
    named_arrive(kFull, 2 * kGroupThreads);
  }

  FJ_DEVICE void take(StepWeights& own, bool is_last) {
    named_sync(kFull, 2 * kGroupThreads);
    FJ_UNROLL
    for (int i = 0; i < kScores / 2; i += 4) {
      const Words4 four = p_[i / 4][thread()];
      FJ_UNROLL
      for (int j = 0; j < 4; ++j) own.p[i + j] = four.at[j];
    }
    own.shrink = shrinks_[thread() / Layout::kLanesInRow];
    if (kResultsFollow && is_last) {
      named_arrive(kFree, 2 * kGroupThreads);
      named_sync(kFull, 2 * kGroupThreads);
    }
    if (is_last) own.result = result();
    named_arrive(kFree, 2 * kGroupThreads);
  }

  // Where both must have come before either goes on.
  FJ_DEVICE static void meet() { named_sync(kMeeting, 2 * kGroupThreads); }

 private:
  static constexpr int kFull = 1, kFree = 2, kMeeting = 4;  // the queries have barrier 3

  // The positions of gathered keys need the room, so there the results follow P in its place.
  static constexpr bool kResultsFollow = Config::kGathersKeys;

  FJ_DEVICE static u32 thread() { return thread_index() % kGroupThreads; }
  FJ_DEVICE MergedRows& result() {
    return (kResultsFollow ? reinterpret_cast<MergedRows*>(p_)
                           : results_)[thread() / Layout::kLanesInRow];
  }

  Words4 p_[kScores / 8][kGroupThreads];
  PerRow<float> shrinks_[kGroupThreads / Layout::kLanesInRow];
  MergedRows results_[kResultsFollow ? 1 : kGroupThreads / Layout::kLanesInRow];
};

template <class Queries>
struct WideKernel : ForwardProducers<Queries> {
  struct Storage : ForwardStorage<Queries> {
    WeightsExchange exchange;
  };

  FJ_DEVICE static void consume(const HopperForward& p, const Bindings& bindings, Storage& shared,
                                int group) {
    const auto rows = ThreadRows::of_queries(p.walk, Layout::first_row());
    if (group == 1) shared.widen(0, warp_in_group());
    for (u32 n = 0, item = ~0U;;) {
      if ((shared.wait_for_step(p, n, false, group, true, item).flags & Step::kEnd) != 0) return;
      float o[accumulators(kGroupValueDim)] = {};
      Softmax softmax;
      MaxScores max_scores;
      StepWeights weights{};
      for (bool is_last = false; !is_last; ++n) {
        shared.wait_for_keys(n, false);
        const Step& step = shared.schedule.steps[n];
        is_last = (step.flags & Step::kLast) != 0;
        if (group == 0) {
          float s[kScores];
          issue_qk(s, shared, n, item);
          StepScores variant(p.walk, step, bindings, rows);
          const ScoreScale scale(p.walk, step, bindings);
          await_products<0>(s);
          kFront != 0 ? shared.release_values(n) : shared.release_keys(n);
          shared.queries.release_if(is_last, 0, item);
          variant.score_and_mask(s, scale);
          max_scores.add(s);
          if (is_last) max_scores.store(p, step, rows, scale);
          find_weights(weights, softmax, s, variant, scale);
          shared.exchange.give(weights, n, is_last);
        } else {
          shared.release_keys(n);
          shared.widen(n + 1, warp_in_group());
          shared.exchange.take(weights, is_last);
        }
        if (any_row([&](int row) { return weights.shrink[row] != 1; }))
          scale_rows(o, weights.shrink);
        add_values(o, weights.p, shared, n, group);
      }
      store(p, shared.schedule.steps[n - 1], rows, group, o, weights.result);
    }
  }

 private:
  static constexpr int kFront = Config::kFrontColumns;

  FJ_DEVICE static void issue_qk(float (&s)[kScores], Storage& shared, u32 n, u32 item) {
    constexpr int kBytes = bytes_of(Config::kScoreType);
    const QueryTile& q = shared.q[0][item % Config::kItemStages];
    multiply(
        s,
        AlongColumns<QueryTile, (Config::kHeadDim - kFront) * kBytes>(q, 0, kFront / kAtomColumns),
        AlongColumns(shared.keys(n)), false);
    if constexpr (kFront != 0) {
      shared.wait_for_values(n, false);
      multiply(s, AlongColumns<QueryTile, kFront * kBytes>(q), AlongColumns(shared.values(n)),
               true);
    }
  }

  // Of two parts of the keys, the first consumer has the one that starts in V's middle.
  FJ_DEVICE static int first_column(int group) { return (1 - group) * kGroupValueDim; }

  template <int N>
  FJ_DEVICE static void add_values(float (&o)[N], u32 (&p)[kScores / 2], Storage& shared, u32 n,
                                   int group) {
    const bool is_in_keys = kFront != 0 && group == 0;
    if (!is_in_keys) shared.wait_for_values(n, false);
    DownRows values(shared.values(n), kFront != 0 ? 0 : first_column(group) / kAtomColumns);
    if constexpr (kFront != 0) {
      DownRows keys(shared.keys(n));
      values.swap_if(is_in_keys, keys);
    }
    pin(o);
    pin(p);
    multiply(o, p, values, true);
    await_products<0>(o, p);
    is_in_keys ? shared.release_keys(n) : shared.release_values(n);
  }

  FJ_DEVICE static void find_weights(StepWeights& weights, Softmax& softmax, float (&s)[kScores],
                                     const StepScores& variant, ScoreScale scale) {
    const PerRow<float> maxima = Softmax::maxima_of(s);
    weights.shrink = for_rows([](int) { return 1.0F; });
    if ((variant.flags() & Step::kFirst) != 0) {
      softmax = Softmax(scale, maxima);
      softmax.shift_large_rows(s);
    } else if (softmax.must_update(maxima)) {
      weights.shrink = softmax.update(maxima);
      softmax.shift_large_rows(s);
    }
    softmax.add(
        softmax.weigh<0, kScores>(weights.p, s, [&](int i) { return variant.survivors[i]; }));
    if ((variant.flags() & Step::kLast) == 0) return;
    FJ_UNROLL
    for (int row = 0; row < Layout::kRows; ++row) weights.result.rows[row] = softmax.result(row);
  }

  template <int N>
  FJ_DEVICE static void store(const HopperForward& p, const Step& last, const ThreadRows& rows,
                              int group, float (&o)[N], const MergedRows& result) {
    Destination to = rows.in(last);
    to.from_column = first_column(group);
    Epilogue epilogue(p, last, to, result);
    epilogue.finish<kGroupValueDim>(o, [&] {
      // The previous log-sum-exps, which both have read, may lie where one stores the new.
      if (!Config::kDecode && p.previous_out.data != nullptr) WeightsExchange::meet();
      store_rows<kGroupValueDim>(epilogue.out(), to, o, false);
    });
  }
};

using Forward = WideKernel<ForwardQueries>;
using Decode = WideKernel<GatheredQueries>;
using Gathering = WideKernel<QueryHeads>;

}  // namespace fj
