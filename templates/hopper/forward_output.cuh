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
  FJ_DEVICE void store_previous_item(auto& mma, const Softmax& softmax) const {
    const Step& last = shared_.schedule.steps[mma.n() - 1];
    if constexpr (Config::kGathersRows) return store_part(mma, softmax, last);
    const Destination to = rows_.in(last);
    Epilogue epilogue(p_, last, to, softmax);
    mma.wait_for_pv();
    if (mma.n() == 0) return;
    if (Config::kRelay && last.part > 0) return handoff(last).give(mma.o, softmax);
    epilogue.finish<kGroupValueDim>(mma.o, [&] {
      if (Config::kStagedOutput && p_.out.type != FloatType::fp32) {
        shared_.staging(group_).store(mma.o, p_, last, group_);
      } else {
        store_rows<kGroupValueDim>(epilogue.out(), to, mma.o, false);
      }
    });
  }

  // True if another block has begun the item.
  FJ_DEVICE bool resume_item(auto& mma, Softmax& softmax) const {
    const Step& step = shared_.schedule.steps[mma.n()];
    if (!Config::kRelay || step.part >= 0) return false;
    handoff(step).take(mma.o, softmax);
    return true;
  }

  FJ_DEVICE void finish() const {
    if (Config::kStagedOutput) OutputStaging::finish();
  }

 private:
  FJ_DEVICE void store_part(auto& mma, const Softmax& softmax, const Step& last) const {
    const EntryPart part(p_.walk, entry_in(p_.walk, last, rows_.positions[0]).number);
    const PerRow<Merged> results = for_rows([&](int row) { return softmax.result(row); });
    mma.wait_for_pv();
    part.store(mma.o, results);
  }

  FJ_DEVICE auto& handoff(const Step& step) const {
    return Handoff<accumulators(kGroupValueDim), Softmax>::of(p_, step);
  }

  const HopperForward& p_;
  Storage& shared_;
  const ThreadRows& rows_;
  const int group_;
};

}  // namespace fj
