// The forward pass and decoding. A work item is a tile of queries, which walks the keys.
//
// With one stage, V lands while the scores are computed and the next K while the weights meet V,
// which takes two barriers a step. With more, K and V come together and one barrier is enough.
#pragma once

#include "common/epilogue.cuh"
#include "common/max_score.cuh"
#include "portable/gather.cuh"
#include "portable/key_groups.cuh"
#include "portable/queries.cuh"
#include "portable/steps.cuh"

namespace fj {

class Forward {
  using Stage = KeysAndValues<Config::kValuesInKeys>;

 public:
  struct Storage {
    Stage stages[Config::kStages];
    Queries::Storage q;
    Schedule schedule;
  };

  FJ_DEVICE Forward(const ForwardParameters& p, const Bindings& bindings, Storage& shared)
      : p_(p), bindings_(bindings), shared_(shared), queries_(shared.q) {
    FJ_UNROLL
    for (int m_tile = 0; m_tile < kMTiles; ++m_tile) {
      m_tiles_[m_tile].rows = score_rows(m_tile, packed_heads(p.walk));
    }
  }

  FJ_DEVICE void start() {
    // Converting waits for memory, so the keys are asked for first.
    if (!kConvertsQueries) queries_.fetch(p_, step(0));
    FJ_NO_UNROLL
    for (int n = 0; n < kLead; ++n) fetch(n, true, !kOneStage);
    if (kConvertsQueries) queries_.fetch(p_, step(0));
  }

  FJ_DEVICE void landed(u32) {}

  FJ_DEVICE void compute(u32 n, bool is_first, bool is_last) {
    const ScoreScale scale(p_.walk, step(n), bindings_);
    if (kOneStage) fetch(n, false, true);
    if (Config::kDecode) fetch(n + kLead, true, true);
    float scores[kMTiles][kScores];
    queries_.meet(scores, RightRows(stage(n).k, warp_column()), is_first);
    if (kOneStage) {
      await_copies<0>();
      sync_block();
    }
    // After the product, which then hides the arithmetic of the addresses.
    if (!Config::kDecode && !kKeysStay) fetch(n + kLead, true, !kOneStage);
    if (is_last) {
      if (!kOneStage) sync_block();
      queries_.fetch(p_, step(n + 1));
      commit_copies();
    }

    Visibility survivors[kMTiles];
    FJ_UNROLL
    for (int m_tile = 0; m_tile < kMTiles; ++m_tile) {
      StepScores variant(p_.walk, step(n), bindings_, m_tiles_[m_tile].rows);
      variant.score_and_mask(scores[m_tile], scale);
      MTile& own = m_tiles_[m_tile];
      own.max_scores.add(scores[m_tile]);
      if (is_last) own.max_scores.store(p_, step(n), own.rows, scale);
      survivors[m_tile] = variant.survivors;
    }
    update_maxima(scores, is_first, scale);
    multiply<kWarpColumns, Config::kWeightType>(
        out_, Weights{*this, scores, survivors},
        RightColumns(stage(n).values(), warp_column(), out_column()));
    if (kKeysStay) {
      sync_block();
      fetch(n + 1, true, false);
    }
    if (is_last) store_item(n);
  }

 private:
  static constexpr bool kOneStage = Config::kStages == 1;
  static constexpr bool kKeysStay = kOneStage && Config::kValuesInKeys;  // until P V has read them
  // Values wider than 256 are split between warps that all compute the scores.
  static constexpr int kOutWidth = Config::kValueDim / Config::kColumnGroups;

  struct MTile {
    ThreadRows rows{0};
    Softmax softmax;
    MaxScores max_scores{};
  };

  // The left operand of P V. Each round computes its own, so few are in registers at a time.
  struct Weights {
    static constexpr int kCount = 16 / bytes_of(Config::kWeightType);

    Forward& kernel;
    const float (&scores)[kMTiles][kScores];
    const Visibility (&survivors)[kMTiles];

    FJ_DEVICE void load(Fragment& a, int m_tile, int round) const {
      const auto survives = [&](int i) { return survivors[m_tile][kCount * round + i]; };
      float some[kCount];
      FJ_UNROLL
      for (int i = 0; i < kCount; ++i) some[i] = scores[m_tile][kCount * round + i];
      u32 words[1][4];
      Softmax& softmax = kernel.m_tiles_[m_tile].softmax;
      softmax.add(softmax.weigh<0, kCount>(words[0], some, survives));
      in_registers(words).load(a, 0, 0);
    }
  };

  FJ_DEVICE static u32 out_column() {
    return warp_index() / (kRowGroups * Config::kScoreGroups) % Config::kColumnGroups * kOutWidth;
  }
  FJ_DEVICE const Step& step(u32 n) const { return shared_.schedule[n]; }
  FJ_DEVICE Stage& stage(u32 n) const { return shared_.stages[n % Config::kStages]; }

  FJ_DEVICE void fetch(u32 n, bool keys, bool values) {
    const Step& from = step(n);
    if constexpr (Config::kGathersKeys) {
      gather(stage(n), p_, bindings_, shared_.schedule, n);
    } else if constexpr (Config::kDecode) {
      const CacheRows rows(p_.walk.cache, from);
      if (keys) rows.fetch(stage(n).k, p_.k);
      if (values && !Config::kValuesInKeys) rows.fetch(stage(n).values(), p_.v);
      if (keys) rows.check(p_.walk, bindings_, from);
    } else {
      const int batch = from.batch_entry;
      const int head = from.kv_head;
      const TileSide side = from.columns;
      if (keys) stage(n).k.fetch(p_.k, batch, head, side);
      if (values && !Config::kValuesInKeys) stage(n).values().fetch(p_.v, batch, head, side);
    }
    commit_copies();
  }

  // One branch for all M tiles, which leaves the exponentials and P V to be interleaved.
  FJ_DEVICE void update_maxima(float (&scores)[kMTiles][kScores], bool is_first, ScoreScale scale) {
    PerRow<float> maxima[kMTiles];
    bool must_update = is_first;
    FJ_UNROLL
    for (int m_tile = 0; m_tile < kMTiles; ++m_tile) {
      maxima[m_tile] = Softmax::maxima_of(scores[m_tile]);
      must_update |= m_tiles_[m_tile].softmax.must_update(maxima[m_tile]);
    }
    if (!must_update) return;
    FJ_UNROLL
    for (int m_tile = 0; m_tile < kMTiles; ++m_tile) {
      Softmax& softmax = m_tiles_[m_tile].softmax;
      if (is_first) softmax = Softmax(scale);
      scale_rows(out_[m_tile], softmax.update(maxima[m_tile]));
      softmax.shift_large_rows(scores[m_tile]);
    }
  }

  FJ_DEVICE void store_item(u32 n) {
    FJ_UNROLL
    for (int m_tile = 0; m_tile < kMTiles; ++m_tile) {
      if constexpr (Config::kScoreGroups > 1) {
        store_m_tile(n, m_tile, merge_key_groups(out_[m_tile], m_tiles_[m_tile].softmax, stage(n)));
      } else {
        store_m_tile(n, m_tile, m_tiles_[m_tile].softmax);
      }
    }
    clear(out_);
  }

  template <class Normaliser>
  FJ_DEVICE void store_m_tile(u32 n, int m_tile, const Normaliser& rows) {
    if (score_group() != 0) return;
    Destination to = m_tiles_[m_tile].rows.in(step(n));
    to.from_column = out_column();
    if (bytes_of(Config::kValueType) == 1) restore_columns(out_[m_tile]);
    Epilogue epilogue(p_, step(n), to, rows);
    epilogue.finish<kOutWidth>(out_[m_tile], [&] {
      // The previous log-sum-exps, which several warps read, may lie where one stores the new.
      if (Config::kColumnGroups > 1 && !Config::kDecode && p_.previous_out.data != nullptr) {
        named_sync(1, Config::kWarps / Config::kScoreGroups * kWarpThreads);
      }
      store_rows<kOutWidth>(epilogue.out(), to, out_[m_tile], false);
    });
  }

  const ForwardParameters& p_;
  const Bindings& bindings_;
  Storage& shared_;
  Queries queries_;
  MTile m_tiles_[kMTiles];
  float out_[kMTiles][round_up(kOutWidth, 16) / 2] = {};
};

}  // namespace fj
