#pragma once

#include "ptx/base.cuh"

namespace fj {

template <int Bytes>
FJ_DEVICE void copy_async(u32 target, const void* source, bool exists) {
  harness::async_copy(target, source, Bytes, exists);
}

FJ_DEVICE void commit_copies() { harness::async_commit(); }

template <int Pending>
FJ_DEVICE void await_copies() {
  harness::async_wait(Pending);
}

}  // namespace fj
