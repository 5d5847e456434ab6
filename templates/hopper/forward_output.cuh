// The forward loop's policy for how an item's O leaves: from registers, through shared memory,
// unfinished to the block that goes on with it, or as a part for the kernel that joins them.
#pragma once

#include "common/entry_parts.cuh"
#include "hopper/forward_storage.cuh"

namespace fj {

template <class Storage>
class ForwardOutput {
 public:
  FJ_DEVICE ForwardOutput(const HopperForward& p, Storage& shared, const ThreadRows& rows,
                          int group)
      : p_(p), shared_(shared), rows_(rows), group_(group) {}

  // What needs no O comes ahead of any branch, so that its shuffles and loads overlap those of the
  // next item's maxima, and the last product.
  FJ_DEVICE void store_previous_item(auto& mma, const Softmax& softmax) {
    const Step& last = shared_.schedule.steps[mma.n() - 1];
    if constexpr (Config::kGathersRows) return store_part(mma, softmax, last);
    const Destination to = rows_.in(last);
    Epilogue epilogue(p_, last, to, softmax);
    bool staging_is_free = false;
    if constexpr (Config::kStagedOutput) staging_is_free = shared_.outputs[group_].is_free(staged_);
    mma.wait_for_pv();
    if (mma.n() == 0) return;
    if (Parts::ends(last)) return Parts::of(p_.stream_k, last).give(softmax, mma.o);
    epilogue.normalise<kGroupValueDim>(mma.o);
    if constexpr (Config::kStagedOutput) {
      if (p_.out.type != FloatType::fp32) {
        return shared_.outputs[group_].send(shared_.output_tile(group_), mma.o, epilogue, last,
                                            staged_++, staging_is_free);
      }
    }
    store_rows<kGroupValueDim>(epilogue.out(), to, mma.o, false);
    epilogue.store_log_sum_exps();
  }

  // True if another block has begun the item.
  FJ_DEVICE bool resume_item(auto& mma, Softmax& softmax) const {
    const Step& step = shared_.schedule.steps[mma.n()];
    if (!Parts::begins(step)) return false;
    softmax = Parts::of(p_.stream_k, step).take(mma.o);
    return true;
  }

  FJ_DEVICE void finish() const {
    if constexpr (Config::kStagedOutput) shared_.outputs[group_].close(staged_);
  }

 private:
  using Parts = Handoff<Softmax>;

  FJ_DEVICE void store_part(auto& mma, const Softmax& softmax, const Step& last) const {
    const EntryPart part(p_.walk, entry_in(p_.walk, last, rows_.positions[0]).number);
    const PerRow<Merged> results = for_rows([&](int row) { return softmax.result(row); });
    mma.wait_for_pv();
    part.store(mma.o, results);
  }

  const HopperForward& p_;
  Storage& shared_;
  const ThreadRows& rows_;
  const int group_;
  u32 staged_ = 0;
};

}  // namespace fj
