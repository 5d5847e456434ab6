#pragma once

#include "ptx/barrier.cuh"

namespace fj {

struct TensorMap;

struct Coordinates {
  int at[5];
};

FJ_DEVICE void prefetch_map(const TensorMap&) {}
FJ_DEVICE void tma_prefetch(const TensorMap&, const Coordinates&) {}

FJ_DEVICE void tma_load(u32 target, const TensorMap& map, const Coordinates& c, Barrier& done) {
  harness::copy_in(target, &map, c.at, shared_address(&done));
}
FJ_DEVICE void tma_store(const TensorMap& map, const Coordinates& c, u32 source) {
  harness::copy_out(&map, c.at, source, false);
}
FJ_DEVICE void tma_add(const TensorMap& map, const Coordinates& c, u32 source) {
  harness::copy_out(&map, c.at, source, true);
}

FJ_DEVICE void tma_commit() { harness::copy_commit(); }
FJ_DEVICE void tma_wait_read() { harness::copy_wait(false); }
FJ_DEVICE void tma_wait_written() { harness::copy_wait(true); }

}  // namespace fj
