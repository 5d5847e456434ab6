// Synchronisation within a block.
#pragma once

#include "ptx/base.cuh"

namespace fj {

FJ_DEVICE void sync_block() { __syncthreads(); }

// Between a kernel and the next in its stream, if that one is launched to start early, which
// takes sm_90.
FJ_DEVICE void let_next_kernel_start() {
  if constexpr (kCapability >= 90) asm volatile("griddepcontrol.launch_dependents;");
}
FJ_DEVICE void wait_for_previous_kernel() {
  if constexpr (kCapability >= 90) asm volatile("griddepcontrol.wait;" ::: "memory");
}

// Hardware barriers 1 to 15. One completes when `threads` have arrived or are waiting.
FJ_DEVICE void named_sync(int id, int threads) {
  asm volatile("bar.sync %0, %1;" ::"r"(id), "r"(threads) : "memory");
}
// For warps that wait at different places in the code.
FJ_DEVICE void named_sync_unaligned(int id, int threads) {
  asm volatile("barrier.sync %0, %1;" ::"r"(id), "r"(threads) : "memory");
}
FJ_DEVICE void named_arrive(int id, int threads) {
  asm volatile("bar.arrive %0, %1;" ::"r"(id), "r"(threads) : "memory");
}

// Makes this thread's writes to shared memory visible to TMA and the tensor cores.
FJ_DEVICE void fence_async_proxy() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }
// The same for the writes to global memory that this thread has made or acquired.
FJ_DEVICE void fence_async_proxy_global() {
  asm volatile("fence.proxy.async.global;" ::: "memory");
}

// An mbarrier in shared memory. A phase ends when all its arrivals and expected bytes are in.
struct Barrier {
  u64 state;

  FJ_DEVICE void init(int arrivals) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(shared_address(this)),
                 "r"(arrivals)
                 : "memory");
  }
  FJ_DEVICE void arrive() {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(shared_address(this)) : "memory");
  }
  FJ_DEVICE void arrive_expecting(int bytes) {
    asm volatile(
        "mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(shared_address(this)),
        "r"(bytes)
        : "memory");
  }
  // Keeps the phase open until this thread's copy_async() calls so far have landed.
  FJ_DEVICE void expect_copies() {
    asm volatile("cp.async.mbarrier.arrive.shared::cta.b64 [%0];" ::"r"(shared_address(this))
                 : "memory");
  }
  // Whether `wait` would return at once.
  FJ_DEVICE bool test(u32 parity) {
    u32 ended;
    asm volatile(
        "{.reg .pred p; mbarrier.test_wait.parity.shared::cta.b64 p, [%1], %2;"
        "selp.u32 %0, 1, 0, p;}"
        : "=r"(ended)
        : "r"(shared_address(this)), "r"(parity)
        : "memory");
    return ended != 0;
  }
  // Returns once the current phase's parity differs from `parity`: at once, for 1 on a new barrier.
  FJ_DEVICE void wait(u32 parity) {
    asm volatile(
        "{.reg .pred p; again: mbarrier.try_wait.parity.shared::cta.b64 p, [%0], %1;"
        "@!p bra again;}" ::"r"(shared_address(this)),
        "r"(parity)
        : "memory");
  }
};

}  // namespace fj
