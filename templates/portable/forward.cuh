// The forward pass and decoding. A work item is a tile of queries, which walks the keys.
//
// With one stage, V lands while the scores are computed and the next K while the weights meet V,
// which takes two barriers a step. With more, K and V come together and one barrier is enough.
#pragma once

#include "common/epilogue.cuh"
#include "portable/cache_rows.cuh"
#include "portable/key_groups.cuh"
#include "portable/queries.cuh"
#include "portable/steps.cuh"

namespace fj {

template <bool ValuesInKeys>
struct KeysAndValues {
  Tile<kTileColumns, Config::kHeadDim, Config::kKeyType> k;
  Tile<kTileColumns, Config::kValueDim, Config::kValueType> v;

  FJ_DEVICE auto& values() { return v; }
};
template <>
struct KeysAndValues<true> {
  Tile<kTileColumns, Config::kHeadDim, Config::kKeyType> k;

  FJ_DEVICE auto& values() { return k; }
};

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
    for (int slab = 0; slab < kSlabs; ++slab) {
      slabs_[slab].rows = score_rows(slab, Config::kDecode ? p.walk.order.heads_per_item : 1);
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
    const float scale = Config::kDescaled ? step(n).scale : p_.walk.problem.scale;
    if (kOneStage) fetch(n, false, true);
    if (Config::kDecode) fetch(n + kLead, true, true);
    float scores[kSlabs][kScores];
    queries_.meet(scores, RightRows(stage(n).k, warp_column()), is_first);
    if (kOneStage) {
      await_copies<0>();
      sync_block();
    }
    // After the product, which then hides the arithmetic of the addresses.
    if (!Config::kDecode) fetch(n + kLead, true, !kOneStage);
    if (is_last) {
      if (!kOneStage) sync_block();
      queries_.fetch(p_, step(n + 1));
      commit_copies();
    }

    FJ_UNROLL
    for (int slab = 0; slab < kSlabs; ++slab) {
      score_and_mask(scores[slab], places(n, slab), scale);
    }
    update_maxima(scores, is_first, scale);
    multiply<kWarpColumns, Config::kWeightType>(
        out_, Weights{*this, scores, n},
        RightColumns(stage(n).values(), warp_column(), out_column()));
    if (is_last) store_item(n);
  }

 private:
  static constexpr bool kOneStage = Config::kStages == 1;
  // Values wider than 256 are split between warps that all compute the scores.
  static constexpr int kOutWidth = Config::kValueDim / Config::kColumnGroups;

  struct Slab {
    ThreadRows rows{0};
    Softmax softmax{1};
  };

  // The left operand of P V. Each round computes its own, so few are in registers at a time.
  struct Weights {
    static constexpr int kCount = 16 / bytes_of(Config::kWeightType);

    Forward& kernel;
    const float (&scores)[kSlabs][kScores];
    u32 n;

    FJ_DEVICE void load(Fragment& a, int slab, int round) const {
      const ScorePlaces places = kernel.places(n, slab);
      const auto survives = [&](int i) {
        return places.survives_dropout(kernel.p_.walk.problem, kCount * round + i);
      };
      float some[kCount];
      FJ_UNROLL
      for (int i = 0; i < kCount; ++i) some[i] = scores[slab][kCount * round + i];
      u32 words[1][4];
      Softmax& softmax = kernel.slabs_[slab].softmax;
      softmax.add(softmax.weigh<0, kCount>(words[0], some, survives));
      in_registers(words).load(a, 0, 0);
    }
  };

  FJ_DEVICE static u32 out_column() {
    return warp_index() / (kRowGroups * Config::kScoreGroups) % Config::kColumnGroups * kOutWidth;
  }
  FJ_DEVICE const Step& step(u32 n) const { return shared_.schedule[n]; }
  FJ_DEVICE Stage& stage(u32 n) const { return shared_.stages[n % Config::kStages]; }
  FJ_DEVICE ScorePlaces places(u32 n, int slab) const {
    return {step(n), bindings_, slabs_[slab].rows};
  }

  FJ_DEVICE void fetch(u32 n, bool keys, bool values) {
    const Step& from = step(n);
    if constexpr (Config::kDecode) {
      const CacheRows rows(p_.walk.cache, from);
      if (keys) rows.fetch(stage(n).k, p_.k);
      if (values && !Config::kValuesInKeys) rows.fetch(stage(n).values(), p_.v);
      if (keys) rows.check(p_.walk, bindings_, from);
    } else {
      const int batch = from.batch_entry;
      const int head = from.kv_head;
      const TileSide side = from.columns;
      if (keys) stage(n).k.fetch(p_.k, batch, head, side);
      if (values) stage(n).values().fetch(p_.v, batch, head, side);
    }
    commit_copies();
  }

  // One branch for all slabs, which leaves the exponentials and P V to be interleaved.
  FJ_DEVICE void update_maxima(float (&scores)[kSlabs][kScores], bool is_first, float scale) {
    PerRow<float> maxima[kSlabs];
    bool must_update = is_first;
    FJ_UNROLL
    for (int slab = 0; slab < kSlabs; ++slab) {
      maxima[slab] = Softmax::maxima_of(scores[slab]);
      must_update |= slabs_[slab].softmax.must_update(maxima[slab]);
    }
    if (!must_update) return;
    FJ_UNROLL
    for (int slab = 0; slab < kSlabs; ++slab) {
      Softmax& softmax = slabs_[slab].softmax;
      if (is_first) softmax = Softmax(scale);
      scale_rows(out_[slab], softmax.update(maxima[slab]));
      softmax.shift_large_rows(scores[slab]);
    }
  }

  FJ_DEVICE void store_item(u32 n) {
    FJ_UNROLL
    for (int slab = 0; slab < kSlabs; ++slab) {
      if constexpr (Config::kScoreGroups > 1) {
        store_slab(n, slab, merge_key_groups(out_[slab], slabs_[slab].softmax, stage(n)));
      } else {
        store_slab(n, slab, slabs_[slab].softmax);
      }
    }
    clear(out_);
  }

  template <class Normaliser>
  FJ_DEVICE void store_slab(u32 n, int slab, const Normaliser& rows) {
    if (score_group() != 0) return;
    Destination to = slabs_[slab].rows.in(step(n));
    to.from_column = out_column();
    if (bytes_of(Config::kValueType) == 1) restore_columns(out_[slab]);
    Epilogue(p_, to, rows, Config::kDescaled ? step(n).value_scale : 1)
        .finish<kOutWidth>(out_[slab],
                           [&] { store_rows<kOutWidth>(p_.out, to, out_[slab], false); });
  }

  const ForwardParameters& p_;
  const Bindings& bindings_;
  Storage& shared_;
  Queries queries_;
  Slab slabs_[kSlabs];
  float out_[kSlabs][round_up(kOutWidth, 16) / 2] = {};
};

}  // namespace fj
