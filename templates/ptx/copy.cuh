// A thread's asynchronous copies from global to shared memory.
#pragma once

#include "ptx/base.cuh"

namespace fj {

// 4 or 16 bytes. Unless the source `exists`, it is not read and the target gets zeros.
template <int Bytes>
FJ_DEVICE void copy_async(u32 target, const void* source, bool exists) {
  if constexpr (Bytes == 16) {
    asm volatile(
        "{.reg .pred p; setp.eq.b32 p, %2, 0;"
        "cp.async.cg.shared.global.L2::128B [%0], [%1], 16, p;}" ::"r"(target),
        "l"(source), "r"(int{exists})
        : "memory");
  } else {
    asm volatile(
        "{.reg .pred p; setp.eq.b32 p, %2, 0; cp.async.ca.shared.global [%0], [%1], 4, p;}" ::"r"(
            target),
        "l"(source), "r"(int{exists})
        : "memory");
  }
}

// Closes a group of this thread's copies, which may be empty.
FJ_DEVICE void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

// Until all but the last `Pending` groups have landed. Other threads see them after a barrier.
template <int Pending>
FJ_DEVICE void await_copies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(Pending) : "memory");
}

}  // namespace fj
