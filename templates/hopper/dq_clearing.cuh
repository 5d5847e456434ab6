// The fused backward sums dQ in fp32. While a kernel of its own cleared the sums, the tensor cores
// would stand still. So the scheduler warps clear most of them, a little ahead of the items.
#pragma once

#include "common/tensor.cuh"
#include "hopper/scheduler.cuh"

namespace fj {

// Each work index after the first wave clears a share of a later (batch, head), whose sums are
// contiguous. An item waits only for the shares of work indices up to its own, and their blocks
// clear before they wait.
class DqClearing {
 public:
  FJ_DEVICE DqClearing(const HopperBackward& p, int work_index) : p_(p), work_index_(work_index) {}

  // The whole warp calls.
  FJ_DEVICE void run() const {
    if (p_.cleared_shares == nullptr || work_index_ < num_blocks()) return;
    clear_share();
    const int item = StreamKPart(p_.walk.order, p_.stream_k, work_index_).item();
    const int batch_head = Item::at(p_.walk.order, item).batch_head;
    if (batch_head < p_.cleared_batch_heads) return;
    while (load_acquire(p_.cleared_shares + batch_head) != shares().value()) pause();
    fence_async_proxy_global();
  }

 private:
  FJ_DEVICE const Divisor& shares() const { return p_.walk.order.kv_slots; }

  FJ_DEVICE void clear_share() const {
    constexpr int kQuadsInRow = Config::kHeadDim / 4;
    const u32 number = work_index_ - num_blocks();
    const int batch_head = p_.cleared_batch_heads + shares().quotient(number);
    if (batch_head >= p_.walk.order.num_batch_heads) return;
    const int rows = p_.walk.order.heads_per_item * p_.walk.problem.q.rows;
    const int share_rows = shares().quotient(rows + shares().value() - 1);
    const int first = least(shares().remainder(number) * share_rows, rows);
    Words4* quad =
        static_cast<Words4*>(p_.dq.data) + (i64{batch_head} * rows + first) * kQuadsInRow;
    const Words4* const end = quad + i64{least(share_rows, rows - first)} * kQuadsInRow;
    for (quad += lane_index(); quad < end; quad += kWarpThreads) *quad = {};
    sync_warp();
    if (lane_index() == 0) add_release(p_.cleared_shares + batch_head, 1);
  }

  const HopperBackward& p_;
  const int work_index_;
};

}  // namespace fj
