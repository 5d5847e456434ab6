#pragma once

#include "ptx/base.cuh"

namespace fj {

FJ_DEVICE void sync_block() { harness::block_barrier(); }

// Kernels run one after another here.
FJ_DEVICE void let_next_kernel_start() {}
FJ_DEVICE void wait_for_previous_kernel() {}

FJ_DEVICE void named_sync(int id, int threads) { harness::named_barrier(id, threads, true); }
FJ_DEVICE void named_sync_unaligned(int id, int threads) { named_sync(id, threads); }
FJ_DEVICE void named_arrive(int id, int threads) { harness::named_barrier(id, threads, false); }

FJ_DEVICE void fence_async_proxy() {}
FJ_DEVICE void fence_async_proxy_global() {}

struct Barrier {
  u64 state;

  FJ_DEVICE void init(int arrivals) { harness::mbarrier_init(shared_address(this), arrivals); }
  FJ_DEVICE void arrive() { harness::mbarrier_arrive(shared_address(this), 0); }
  FJ_DEVICE void arrive_expecting(int bytes) {
    harness::mbarrier_arrive(shared_address(this), bytes);
  }
  FJ_DEVICE void expect_copies() { harness::async_signal(shared_address(this)); }
  FJ_DEVICE bool test(u32 parity) { return harness::mbarrier_test(shared_address(this), parity); }
  FJ_DEVICE void wait(u32 parity) { harness::mbarrier_wait(shared_address(this), parity); }
};

}  // namespace fj
