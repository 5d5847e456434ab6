// TMA, on tensor maps of five axes. One thread makes each call.
#pragma once

#include "ptx/barrier.cuh"

namespace fj {

struct TensorMap;

// Innermost first.
struct Coordinates {
  int at[5];
};

FJ_DEVICE void prefetch_map(const TensorMap& map) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(&map));
}

// Copies one box to shared memory and counts all its bytes on `done`, also the zeros that stand in
// for what lies outside the tensor.
FJ_DEVICE void tma_load(u32 target, const TensorMap& map, const Coordinates& c, Barrier& done) {
  asm volatile(
      "cp.async.bulk.tensor.5d.shared::cluster.global.mbarrier::complete_tx::bytes"
      " [%0], [%1, {%3, %4, %5, %6, %7}], [%2];" ::"r"(target),
      "l"(&map), "r"(shared_address(&done)), "r"(c.at[0]), "r"(c.at[1]), "r"(c.at[2]), "r"(c.at[3]),
      "r"(c.at[4])
      : "memory");
}

FJ_DEVICE void tma_prefetch(const TensorMap& map, const Coordinates& c) {
  asm volatile("cp.async.bulk.prefetch.tensor.5d.L2.global [%0, {%1, %2, %3, %4, %5}];" ::"l"(&map),
               "r"(c.at[0]), "r"(c.at[1]), "r"(c.at[2]), "r"(c.at[3]), "r"(c.at[4]));
}

// Both skip what lies outside the tensor, and join the thread's open group of stores.
FJ_DEVICE void tma_store(const TensorMap& map, const Coordinates& c, u32 source) {
  asm volatile(
      "cp.async.bulk.tensor.5d.global.shared::cta.bulk_group [%0, {%2, %3, %4, %5, %6}], [%1];" ::
          "l"(&map),
      "r"(source), "r"(c.at[0]), "r"(c.at[1]), "r"(c.at[2]), "r"(c.at[3]), "r"(c.at[4])
      : "memory");
}
FJ_DEVICE void tma_add(const TensorMap& map, const Coordinates& c, u32 source) {
  asm volatile(
      "cp.reduce.async.bulk.tensor.5d.global.shared::cta.add.bulk_group"
      " [%0, {%2, %3, %4, %5, %6}], [%1];" ::"l"(&map),
      "r"(source), "r"(c.at[0]), "r"(c.at[1]), "r"(c.at[2]), "r"(c.at[3]), "r"(c.at[4])
      : "memory");
}

FJ_DEVICE void tma_commit() { asm volatile("cp.async.bulk.commit_group;" ::: "memory"); }
// Until this thread's groups have read their sources, which may then be overwritten.
FJ_DEVICE void tma_wait_read() { asm volatile("cp.async.bulk.wait_group.read 0;" ::: "memory"); }
// Until they have also reached global memory.
FJ_DEVICE void tma_wait_written() { asm volatile("cp.async.bulk.wait_group 0;" ::: "memory"); }

}  // namespace fj
