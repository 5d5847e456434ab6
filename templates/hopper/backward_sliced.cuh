// The backward pass for heads wider than 256. One gradient of 64 rows fills both consumers'
// registers, so each of dQ, dK and dV takes a launch. With V inside K, dK's also finds dV.
#pragma once

#include "hopper/column_share.cuh"
#include "hopper/handover.cuh"

namespace fj {

// Of a step's queries, where they are its columns. A lane of the loading warp brings each.
struct QueryNumbers {
  float origins[kWarpThreads], deltas[kWarpThreads];
};

// A consumer's share of those.
class LandedStatistics {
 public:
  LandedStatistics() = default;
  FJ_DEVICE LandedStatistics(const QueryNumbers& numbers, u32 flags)
      : has_large_((flags & Step::kHasLargeLse) != 0) {
    FJ_UNROLL
    for (int place = 0; place < kScoresInRow; ++place) {
      origins_[place] = numbers.origins[Layout::first_column() + Layout::column_at(place)];
      deltas_[place] = numbers.deltas[Layout::first_column() + Layout::column_at(place)];
    }
  }

  FJ_DEVICE void settle() {}
  FJ_DEVICE bool has_large() const { return has_large_; }
  FJ_DEVICE void fetch_deltas() {}
  FJ_DEVICE float origin(int i) const { return origins_[Layout::place_of(i)]; }
  FJ_DEVICE float delta(int i) const { return deltas_[Layout::place_of(i)]; }

 private:
  float origins_[kScoresInRow];
  float deltas_[kScoresInRow];
  bool has_large_;
};

enum class Gradient { dq, dk, dv };

// An item holds one side's `head`, K or Q, and `value`, V or dO, and walks the other's.
template <Gradient Which>
struct SliceTiles {
  static constexpr bool kHoldsValue =
      Which == Gradient::dq || (Which == Gradient::dk && !Config::kValuesInKeys);
  static constexpr bool kWalksValue = Which != Gradient::dq || !Config::kValuesInKeys;
  // Shared memory is then full: a walked value has one buffer, and once dP has read it the
  // consumers exchange their products there.
  static constexpr bool kIsTight = kHoldsValue && kWalksValue;
  static constexpr int kValueStages = kIsTight ? 1 : 2;

  using HeldValue = Tile<kTileRows, Config::kValueDim>;
  using WalkedValue = Tile<kTileColumns, Config::kValueDim>;
  static constexpr int kHeldBytes = kHoldsValue ? sizeof(HeldValue) : 0;
  static constexpr int kWalkedBytes = kWalksValue ? kValueStages * sizeof(WalkedValue) : 0;
  static constexpr int kExchangeStart = kHeldBytes + (kIsTight ? 0 : kWalkedBytes);

  FJ_DEVICE HeldValue& held_value() {
    return *reinterpret_cast<HeldValue*>(kHoldsValue ? rest : held_head.bytes);
  }
  FJ_DEVICE auto& head(u32 n) { return heads[n % 2]; }
  FJ_DEVICE WalkedValue& value(u32 n) {
    if (!kWalksValue) return reinterpret_cast<WalkedValue&>(head(n));
    return reinterpret_cast<WalkedValue*>(rest + kHeldBytes)[n % kValueStages];
  }
  FJ_DEVICE Handover& exchange(int group) {
    return reinterpret_cast<Handover*>(rest + kExchangeStart)[group];
  }

  Tile<kTileRows, Config::kHeadDim> held_head;
  Tile<kTileColumns, Config::kHeadDim> heads[2];
  char rest[greatest(kHeldBytes + kWalkedBytes, kExchangeStart + 2 * sizeof(Handover))];
};

constexpr Gradient kFirstGradient = Config::kKeysOuter ? Gradient::dk : Gradient::dq;
constexpr Gradient kLastGradient =
    Config::kKeysOuter && !Config::kValuesInKeys ? Gradient::dv : kFirstGradient;

struct SliceStorage {
  char tiles[greatest(sizeof(SliceTiles<kFirstGradient>), sizeof(SliceTiles<kLastGradient>))];
  QueryNumbers numbers[2];  // arrive with the heads
  Schedule schedule;
  Ring<1> item_ring, tight_ring;
  Ring<2> head_ring, value_ring;

  FJ_DEVICE void init() {
    constexpr int kWarps = 2 * kGroupWarps;
    item_ring.init(2, kWarps);
    tight_ring.init(1, kWarps);
    head_ring.init(2, kWarps);
    value_ring.init(1, kWarps);
  }
};

template <Gradient Which>
class Slice {
  using Tiles = SliceTiles<Which>;

 public:
  FJ_DEVICE Slice(const HopperBackward& p, const Bindings& bindings, SliceStorage& shared)
      : p_(p),
        bindings_(bindings),
        shared_(shared),
        tiles_(*reinterpret_cast<Tiles*>(shared.tiles)) {}

  FJ_DEVICE void load() {
    for (;; ++n_) {
      const Step& step = shared_.schedule.steps.wait(n_);
      const u32 flags = step.flags;
      const bool has_query = Config::kKeysOuter && lane_index() < step.columns.loaded;
      const auto number_in = [&](const Rows& tensor) {
        return *row_of<float>(tensor, step.batch_entry, step.columns.row + lane_index(), step.head);
      };
      const float lse = has_query ? number_in(p_.lse.rounded) : -infinity();
      const float delta = has_query ? number_in(p_.delta) : 0;
      Barrier& full = shared_.head_ring.acquire(n_);
      if (elect_one()) load_head<Config::kKeysOuter>(tiles_.head(n_), step, full);
      if constexpr (Config::kKeysOuter) {
        shared_.numbers[n_ % 2].origins[lane_index()] = weight_origin(lse);
        shared_.numbers[n_ % 2].deltas[lane_index()] = delta;
        if (any_lane(is_large(lse)) && elect_one()) {
          shared_.schedule.steps.add_flags(n_, Step::kHasLargeLse);
        }
      }
      shared_.head_ring.arrive_as_warp(full);
      if ((flags & Step::kEnd) != 0) return;
      if (elect_one()) load_rest(step);
      item_ += (flags & Step::kFirst) != 0 ? 1 : 0;
    }
  }

  FJ_DEVICE void consume(int group) {
    for (;; ++item_) {
      shared_.head_ring.wait(n_);
      if ((step().flags & Step::kEnd) != 0) return;
      run_item(group);
    }
  }

 private:
  static constexpr bool kAddsDs = Which != Gradient::dv;
  static constexpr bool kAddsWeights = Config::kKeysOuter && Which == kLastGradient;
  using Statistics = If<Config::kKeysOuter, LandedStatistics, RowStatistics>;

  FJ_DEVICE const Step& step() const { return shared_.schedule.steps[n_]; }
  FJ_DEVICE auto& value_ring() const {
    if constexpr (Tiles::kIsTight) {
      return shared_.tight_ring;
    } else {
      return shared_.value_ring;
    }
  }

  FJ_DEVICE void load_rest(const Step& step) const {
    constexpr bool kWalksQueries = Config::kKeysOuter;
    if (Tiles::kWalksValue)
      load_value<kWalksQueries>(tiles_.value(n_), step, value_ring().acquire(n_));
    if ((step.flags & Step::kFirst) != 0) {
      Barrier& full = shared_.item_ring.acquire(item_);
      load_head<!kWalksQueries>(tiles_.held_head, step, full);
      Tiles::kHoldsValue ? load_value<!kWalksQueries>(tiles_.held_value(), step, full)
                         : full.arrive();
    }
    shared_.schedule.steps.mark_loaded(n_);
  }

  template <bool OfQueries>
  FJ_DEVICE void load_head(auto& tile, const Step& step, Barrier& full) const {
    OfQueries ? tile.load(p_.q_map, p_.q, step.batch_entry, step.head, step.q(), full)
              : tile.load(p_.k_map, p_.k, step.batch_entry, step.kv_head, step.kv(), full);
  }
  template <bool OfQueries>
  FJ_DEVICE void load_value(auto& tile, const Step& step, Barrier& full) const {
    OfQueries ? tile.load(p_.dout_map, p_.dout, step.batch_entry, step.head, step.q(), full)
              : tile.load(p_.v_map, p_.v, step.batch_entry, step.kv_head, step.kv(), full);
  }

  FJ_DEVICE auto find_statistics(const ThreadRows& rows, u32 flags) const {
    if constexpr (Config::kKeysOuter) {
      return LandedStatistics(shared_.numbers[n_ % 2], flags);
    } else {
      return RowStatistics(p_, step(), rows);
    }
  }

  FJ_DEVICE void run_item(int group) {
    const ThreadRows rows(Layout::first_row());
    const CommonFactor factor(p_.walk.problem);
    ColumnShare<kAddsDs ? Config::kHeadDim : Config::kValueDim> sums(group);
    Statistics statistics;
    CarriedSums carried;
    shared_.item_ring.wait(item_);
    for (;; ++n_) {
      shared_.head_ring.wait(n_);
      const u32 flags = step().flags;
      const bool has_new_queries = Config::kKeysOuter || (flags & Step::kFirst) != 0;
      if (has_new_queries) statistics = find_statistics(rows, flags);
      float s[kScores];
      float dp[kScores] = {};
      group == 0 ? find_products<0>(s, dp) : find_products<1>(s, dp);
      shared_.item_ring.release_if((flags & Step::kLast) != 0, item_);
      if (!kAddsDs) shared_.head_ring.release(n_);

      if (has_new_queries) statistics.settle();
      ScoreGradient gradient(p_, bindings_, step(), rows, statistics);
      gradient.find_mask();
      gradient.shift_large_rows(s, [] {});
      gradient.begin(s);
      const GradientTerms terms = gradient.finish(s, dp);
      u32 weights[kScores / 2] = {};
      u32 ds[kScores / 2] = {};
      if (kAddsWeights) to_operand(weights, s, factor.of_weights);
      if (kAddsDs) to_operand(ds, dp, factor.of_ds);

      if (kAddsWeights) value_ring().wait(n_);
      sums.begin(weights, ds);
      if constexpr (kAddsDs) sums.add(ds, tiles_.head(n_));
      if constexpr (kAddsWeights) sums.add(weights, tiles_.value(n_));
      if constexpr (kAddsDs) {
        if (group == 0) {
          InputGradients(p_, bindings_, step(), rows, terms).deliver(carried, step().ends_head());
        }
      }
      sums.await(weights, ds);
      if (kAddsDs) shared_.head_ring.release(n_);
      if (kAddsWeights) value_ring().release(n_);
      if ((flags & Step::kLast) != 0) break;
    }
    Destination to = rows.in(step());
    if (Config::kSharesKeySums) to.batch = step().batch_entry;
    sums.store(Which == Gradient::dq ? p_.dq
               : kAddsDs             ? p_.dk
                                     : p_.dv,
               to, factor.of_results, Config::kKeysOuter ? p_.add_dkv : p_.add_dq);
    ++n_;
  }

  // The first consumer computes S, and the second dP. Where dP is not needed, each has half of S's
  // terms.
  template <int Group>
  FJ_DEVICE void find_products(float (&s)[kScores], float (&dp)[kScores]) const {
    float(&own)[kScores] = kAddsDs && Group == 1 ? dp : s;
    float(&other)[kScores] = kAddsDs && Group == 1 ? s : dp;
    const AlongColumns held(tiles_.held_head);
    const AlongColumns walked(tiles_.head(n_));
    if constexpr (!kAddsDs) {
      constexpr int kHalf = decltype(held)::kSteps / 2;
      FJ_UNROLL
      for (float& x : own) x = 0;
      pin(own);
      wgmma_fence();
      issue<Group * kHalf, (Group + 1) * kHalf>(own, held, walked, true);
    } else if constexpr (Group == 0) {
      multiply(own, held, walked, false);
    } else {
      if (Tiles::kWalksValue) value_ring().wait(n_);
      multiply(own, AlongColumns(tiles_.held_value()), AlongColumns(tiles_.value(n_)), false);
    }
    await_products<0>(own);
    sync_consumers();
    tiles_.exchange(Group).write(own);
    sync_consumers();
    tiles_.exchange(1 - Group).read(other);
    FJ_UNROLL
    for (int i = 0; !kAddsDs && i < kScores; ++i) {
      s[i] += dp[i];
      dp[i] = 0;
    }
    if (Tiles::kIsTight) {
      pin(other);
      fence_async_proxy();
      value_ring().release(n_);
    }
  }

  const HopperBackward& p_;
  const Bindings& bindings_;
  SliceStorage& shared_;
  Tiles& tiles_;
  u32 n_ = 0;
  u32 item_ = 0;
};

struct Backward {
  using Storage = SliceStorage;

  FJ_DEVICE static void load(const HopperBackward& p, const Bindings& bindings, Storage& shared) {
    with_slice(p, bindings, shared, [](auto slice) { slice.load(); });
  }
  FJ_DEVICE static void consume(const HopperBackward& p, const Bindings& bindings, Storage& shared,
                                int group) {
    with_slice(p, bindings, shared, [&](auto slice) { slice.consume(group); });
  }

 private:
  FJ_DEVICE static void with_slice(const HopperBackward& p, const Bindings& bindings,
                                   Storage& shared, auto run) {
    if (kLastGradient != kFirstGradient && p.finds_dv) {
      run(Slice<kLastGradient>(p, bindings, shared));
    } else {
      run(Slice<kFirstGradient>(p, bindings, shared));
    }
  }
};

}  // namespace fj
