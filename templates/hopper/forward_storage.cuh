// The forward pass's shared memory, and the warps that fill it. Filling n of V is for step n - 1,
// whose weights meet their values during step n; in the wide loop it is for step n.
#pragma once

#include "hopper/feed.cuh"
#include "hopper/head_start.cuh"
#include "hopper/output_staging.cuh"
#include "hopper/queries.cuh"

namespace fj {

constexpr int kGroupValueDim = Config::kValueDim / kColumnGroups;
constexpr bool kWide = kColumnGroups > 1;

template <class Queries>
class ForwardStorage {
  // With Config::kFrontColumns, `v` brings those of the keys and `k` the rest.
  using Keys = Feed<Config::kKeyType, Config::kScoreType, Config::kHeadDim - Config::kFrontColumns,
                    Config::kStages>;
  using Values = Feed<Config::kValueType, Config::kWeightType,
                      Config::kFrontColumns != 0 ? Config::kFrontColumns : Config::kValueDim,
                      Config::kFrontColumns != 0 ? Config::kStages : Config::kValueStages>;
  // V is then the front of the previous step's K, which stays until those weights have met it.
  static constexpr bool kShared = Config::kValuesInKeys && !kWide;
  static constexpr int kFeedBytes = Keys::kBytes + (kShared ? 0 : Values::kBytes);

 public:
  FJ_DEVICE void init() {
    queries.init();
    k.init();
    v.init();
    if constexpr (Config::kStagedOutput) {
      for (OutputChannel& channel : outputs) channel.init();
    }
  }

  FJ_DEVICE void load(const HopperForward& p, const Bindings& bindings) {
    if constexpr (Config::kGathersKeys) return gather(p, bindings);
    if (!Config::kDecode && !elect_one()) return;
    const bool loads_keys = Config::kLoaderWarps == 1 || thread_index() / kWarpThreads == 1;
    const bool loads_values = Config::kLoaderWarps == 1 ? !kShared : !loads_keys;
    StepQueue& steps = schedule.steps;
    for (u32 n = 0, item = 0;; ++n) {
      const Step& step = steps.wait(n);
      const u32 flags = step.flags;
      if (loads_keys && !k.load(tiles, n, p, p.k_map, p.k, step)) check_pages(p, bindings, step);
      if (loads_values && !(kWide && (flags & Step::kEnd) != 0))
        v.load(value_tiles(), n, p, p.v_map, p.v, steps[kWide ? n : n - 1]);
      if (loads_keys && (flags & Step::kFirst) != 0) queries.load(q, p, step, item++);
      if ((flags & Step::kEnd) != 0) return;
      if (!Config::kDecode || lane_index() == 0) steps.mark_loaded(n);
    }
  }

  // True after the block's last step.
  FJ_DEVICE bool widen(u32 n, int warp) {
    const bool is_end = k.widen(tiles, n, schedule.steps, warp);
    return kShared || (kWide && is_end) ? is_end : v.widen(value_tiles(), n, schedule.steps, warp);
  }

  FJ_DEVICE void store_outputs(const HopperForward& p) {
    bool is_open = true;
    for (u32 n = 0; is_open; ++n) {
      FJ_NO_UNROLL
      for (int group = 0; group < Config::kConsumers; ++group)
        is_open = outputs[group].store(output_tile(group), p, group, n);
    }
    if (elect_one()) tma_wait_written();
  }

  // The rest is for the consumers.
  // For its keys, and for the queries of an item that it begins.
  FJ_DEVICE const Step& wait_for_step(const HopperForward& p, u32 n, bool keys_were_in, int group,
                                      bool begins_item, u32& item) {
    const Step& step = schedule.steps[n];
    // Behind a block's first keys its gathered queries would take microseconds.
    const bool queries_lead = Config::kDecode && n == 0;
    if (queries_lead) {
      if (group == 0 && Config::kKeyBlock == 0) {
        prefetch_first_tiles<kGroupThreads, Keys::kRowBytes, kShared ? 0 : Values::kRowBytes>(
            p, thread_index() % kGroupThreads);
      }
      schedule.steps.wait_for_first();
    } else {
      wait_for_keys(n, keys_were_in);
    }
    if (begins_item) queries.begin(q, p, step, group, ++item);
    if (queries_lead) wait_for_keys(0, false);
    return step;
  }

  FJ_DEVICE bool keys_are_in(u32 n) { return k.ring().is_full(n); }
  FJ_DEVICE void wait_for_keys(u32 n, bool were_in) {
    k.ring().wait(n, were_in);
    if (Config::kGathersKeys) fence_async_proxy();
  }
  FJ_DEVICE const auto& keys(u32 n) { return Keys::operand(tiles, n); }
  FJ_DEVICE void release_keys(u32 n) {
    if (!kShared) k.ring().release(n);
  }

  FJ_DEVICE bool values_are_in(u32 n) { return kShared || v.ring().is_full(n); }
  FJ_DEVICE void wait_for_values(u32 n, bool were_in) {
    v.ring().wait(n, kShared || were_in);
    if (Config::kGathersKeys && !kShared) fence_async_proxy();
  }
  FJ_DEVICE const auto& values(u32 n) {
    if constexpr (kShared) {
      return Keys::operand(tiles, n > 0 ? n - 1 : 0);
    } else {
      return Values::operand(value_tiles(), n);
    }
  }
  FJ_DEVICE void release_values(u32 n) {
    if (kShared) {
      k.ring().release_if(n > 0, n - 1);
    } else {
      v.ring().release(n);
    }
  }

  FJ_DEVICE OutputTile& output_tile(int group) {
    return reinterpret_cast<OutputTile*>(tiles + kFeedBytes)[group];
  }

  QueryTiles q;
  char tiles[kFeedBytes + (Config::kStagedOutput ? Config::kConsumers * sizeof(OutputTile) : 0)];
  Schedule schedule;
  Queries queries;
  Keys k;
  Values v;
  struct None {};
  If<Config::kStagedOutput != 0, OutputChannel[Config::kConsumers], None> outputs;
  If<Config::kGathersKeys, GatheredKeys[Config::kStages + 1], None> positions;

 private:
  // The warps take the steps in turn. In the wide loop, whose two tiles of a step become free at
  // different times, each takes one of those.
  FJ_DEVICE void gather(const HopperForward& p, const Bindings& bindings) {
    const u32 warp = thread_index() / kWarpThreads - 1;
    StepQueue& steps = schedule.steps;
    if (!kShared && !kWide && warp == 1) v.gather(value_tiles(), 0, Gather(), p.v, [] {});
    for (u32 n = 0, item = 0;; ++n) {
      Step& step = steps.wait(n);
      const u32 flags = step.flags;
      const bool is_end = (flags & Step::kEnd) != 0;
      const bool copies_keys = warp == (kWide ? 0 : n % Config::kLoaderWarps);
      const bool copies_values = !kShared && !is_end && copies_keys != kWide;
      if (copies_keys || copies_values) {
        const Gather keys(p.walk, bindings, step);
        if (copies_keys) {
          k.gather(tiles, n, keys, p.k,
                   [&] { keys.write_positions(positions[n % (Config::kStages + 1)], step); });
        }
        if (copies_values) v.gather(value_tiles(), kWide ? n : n + 1, keys, p.v, [] {});
      }
      if (warp == 0 && (flags & Step::kFirst) != 0) {
        if (lane_index() == 0) queries.load(q, p, step, item);
        ++item;
      }
      sync_warp();
      if (is_end) return Gather::finish();
      if (lane_index() == 0) steps.mark_loaded(n);
    }
  }

  FJ_DEVICE static void check_pages(const HopperForward& p, const Bindings& bindings,
                                    const Step& step) {
    FJ_NO_UNROLL
    for (int place = lane_index(); place < step.columns.loaded; place += kWarpThreads) {
      check_page(p.walk, bindings, step, place);
    }
    sync_warp();
  }

  FJ_DEVICE char* value_tiles() { return tiles + Keys::kBytes; }
};

// The roles of a forward kernel beside its consumers.
template <class Queries>
struct ForwardProducers {
  using Storage = ForwardStorage<Queries>;

  FJ_DEVICE static void on_draw(const HopperForward& p, int, const Step* item) {
    // Rows of odd sizes keep TMA so busy that it has no time to fetch them twice.
    if (!Config::kDecode && QueryTile::kRowBytes % 64 != 0) return;
    if (item != nullptr) Queries::prefetch(p, *item);
  }
  FJ_DEVICE static void load(const HopperForward& p, const Bindings& bindings, Storage& shared) {
    shared.load(p, bindings);
  }
  FJ_DEVICE static void assist(const HopperForward& p, Storage& shared, int warp) {
    if constexpr (Config::kStagedOutput) {
      shared.store_outputs(p);
    } else {
      for (u32 n = 0; !shared.widen(n, warp); ++n) {
      }
    }
  }
};

}  // namespace fj
