// The whole backward pass where each query has a list of its own. A work item is 64 heads of one
// query: it sums their dQ, and adds each step's dK and dV to those of the keys that it gathered.
// Those two products do not read the keys, so the next ones land meanwhile, in the only buffer.
#pragma once

#include "common/key_sums.cuh"
#include "hopper/column_share.cuh"
#include "hopper/gather.cuh"

namespace fj {

class Backward {
  using HeadTile = Tile<kGroupRows, Config::kHeadDim>;
  using ValueTile = Tile<kGroupRows, Config::kValueDim>;
  using ScoreTile = Tile<kGroupRows, kTileColumns>;
  static constexpr bool kShared = Config::kValuesInKeys;

 public:
  struct Storage {
    HeadTile q, k;
    ValueTile dout_and_v[kShared ? 1 : 2];
    ScoreTile weights, ds;
    Schedule schedule;
    GatheredKeys positions[2];
    Ring<1> item_ring, key_ring;

    FJ_DEVICE void init() {
      item_ring.init(2, 2 * kGroupWarps);
      key_ring.init(1, 2 * kGroupWarps);
    }
    FJ_DEVICE ValueTile& dout() { return dout_and_v[0]; }
    FJ_DEVICE ValueTile& v() {
      return kShared ? reinterpret_cast<ValueTile&>(k) : dout_and_v[kShared ? 0 : 1];
    }
  };

  FJ_DEVICE static void on_draw(const HopperBackward& p, int, const Step* item) {
    if (item == nullptr) return;
    prefetch_heads<HeadTile>(p.q_map, p.q, p.walk, *item);
    prefetch_heads<ValueTile>(p.dout_map, p.dout, p.walk, *item);
  }

  FJ_DEVICE static void load(const HopperBackward& p, const Bindings& bindings, Storage& shared) {
    StepQueue& steps = shared.schedule.steps;
    for (u32 n = 0, item = 0;; ++n) {
      Step& step = steps.wait(n);
      const u32 flags = step.flags;
      const Gather keys(p.walk, bindings, step);
      Barrier& full = shared.key_ring.acquire(n);
      keys.copy(shared.k, p.k);
      if (!kShared) keys.copy(shared.v(), p.v);
      keys.write_positions(shared.positions[n % 2], step);
      Gather::signal(full);
      if ((flags & Step::kEnd) != 0) return Gather::finish();
      if ((flags & Step::kFirst) != 0) {
        Barrier& item_full = shared.item_ring.acquire(item++);
        if (elect_one()) {
          load_heads(shared.q, p.q_map, p.q, p.walk, step, item_full);
          load_heads(shared.dout(), p.dout_map, p.dout, p.walk, step, item_full);
        }
      }
      sync_warp();
      if (lane_index() == 0) steps.mark_loaded(n);
    }
  }

  FJ_DEVICE static void consume(const HopperBackward& p, const Bindings& bindings, Storage& shared,
                                int group) {
    Backward consumer(p, bindings, shared, group);
    for (; consumer.item_begins(); ++consumer.item_) consumer.run_item();
  }

 private:
  FJ_DEVICE Backward(const HopperBackward& p, const Bindings& bindings, Storage& shared, int group)
      : p_(p), bindings_(bindings), shared_(shared), group_(group) {}

  FJ_DEVICE const Step& step() const { return shared_.schedule.steps[n_]; }
  FJ_DEVICE ThreadRows rows() const {
    return ThreadRows(Layout::first_row(), packed_heads(p_.walk), group_ * kWarpColumns);
  }

  FJ_DEVICE bool item_begins() const {
    shared_.key_ring.wait(n_);
    return (step().flags & Step::kEnd) == 0;
  }

  FJ_DEVICE void run_item() {
    RowStatistics statistics(p_, step(), rows());
    ColumnShare<Config::kHeadDim> dq(group_);
    shared_.item_ring.wait(item_);
    statistics.settle();
    for (;; ++n_) {
      shared_.key_ring.wait(n_);
      fence_async_proxy();
      write_score_gradient(statistics);
      dq.begin();
      dq.add(AlongColumns(shared_.ds), shared_.k);
      dq.await();
      shared_.key_ring.release(n_);
      add_key_gradient<Config::kHeadDim>(p_.dk, shared_.ds, shared_.q);
      if (!kShared) add_key_gradient<Config::kValueDim>(p_.dv, shared_.weights, shared_.dout());
      if ((step().flags & Step::kLast) != 0) break;
    }
    shared_.item_ring.release(item_);
    dq.store(p_.dq, rows().in(step()), CommonFactor(p_.walk.problem).of_results, p_.add_dq);
    ++n_;
  }

  // Each consumer turns half of the keys' products into P and dS.
  FJ_DEVICE void write_score_gradient(const RowStatistics& statistics) const {
    float s[kScores];
    float dp[kScores];
    if (group_ == 0) {
      find_product<0>(s, dp, shared_.q, shared_.k);
    } else {
      find_product<1>(dp, s, shared_.dout(), shared_.v());
    }
    ScoreGradient gradient(p_, bindings_, step(), rows(), statistics);
    gradient.shift_large_rows(s, [] {});
    gradient.begin(s);
    const GradientTerms terms = gradient.finish(s, dp);
    const CommonFactor factor(p_.walk.problem);
    const u32 from_step = group_ * kWarpColumns / kProductDepth;
    u32 operand[kScores / 2];
    sync_warp();
    to_operand(operand, s, factor.of_weights);
    shared_.weights.write(0, operand, from_step);
    to_operand(operand, dp, factor.of_ds);
    shared_.ds.write(0, operand, from_step);
    CarriedSums none;
    InputGradients(p_, bindings_, step(), rows(), terms).deliver(none, false);
    fence_async_proxy();
    sync_consumers();
  }

  // Keeps the consumer's own half of its product, and gets that half of the other's. They pass
  // through the bytes of the tiles of P and dS that the receiving warp will then write itself.
  template <int Group>
  FJ_DEVICE void find_product(float (&kept)[kScores], float (&got)[kScores], const auto& rows,
                              const auto& keys) const {
    float product[2 * kScores];
    multiply(product, AlongColumns(rows), AlongColumns(keys), false);
    await_products<0>(product);
    const u32 thread = opaque(thread_index()) % kGroupThreads;
    const auto address = [&](int receiver, int four) {
      const ScoreTile& tile = four < 2 ? shared_.weights : shared_.ds;
      return tile.chunk_address(thread / kWarpThreads * 16 + thread % 16,
                                4 * receiver + thread / 16 % 2 * 2 + four % 2);
    };
    sync_consumers();  // the last step's products have read those tiles
    FJ_UNROLL
    for (int four = 0; four < kScores / 4; ++four) {
      const float* x = product + (1 - Group) * kScores + 4 * four;
      store_shared(address(1 - Group, four),
                   {bits_of(x[0]), bits_of(x[1]), bits_of(x[2]), bits_of(x[3])});
    }
    sync_consumers();
    FJ_UNROLL
    for (int four = 0; four < kScores / 4; ++four) {
      u32 words[4];
      load_shared(words, address(Group, four));
      FJ_UNROLL
      for (int i = 0; i < 4; ++i) {
        got[4 * four + i] = float_from_bits(words[i]);
        // A real copy: with the accumulators alive after the branch, the products are serialised.
        kept[4 * four + i] = exact_add(product[Group * kScores + 4 * four + i], 0);
      }
    }
  }

  // An atom at a time. One consumer has the tensor cores while the other is at its atomics.
  template <int Width>
  FJ_DEVICE void add_key_gradient(const Rows& tensor, const ScoreTile& left,
                                  const auto& right) const {
    using Share = ColumnShare<Width>;
    const KeySums sums(p_.walk.problem, tensor, step(), Layout::first_row());
    const float factor = CommonFactor(p_.walk.problem).of_results;
    const auto add_atom = [&](int atom, bool has_values) {
      float piece[accumulators(kAtomColumns)];
      multiply(piece, DownRows(left), DownRows(right, atom), false);
      if (has_values) issue(piece, DownRows(shared_.weights), DownRows(shared_.dout(), atom), true);
      await_products<0>(piece);
      sums.add<Width>(atom * kAtomColumns, piece, factor);
    };
    FJ_NO_UNROLL
    for (int i = 0; i < Share::kOwnAtoms; ++i) add_atom(group_ * Share::kOwnAtoms + i, kShared);
    if (Share::kHasOdd && group_ == 1) add_atom(2 * Share::kOwnAtoms, false);
  }

  const HopperBackward& p_;
  const Bindings& bindings_;
  Storage& shared_;
  const int group_;
  u32 n_ = 0;
  u32 item_ = 0;
};

}  // namespace fj
