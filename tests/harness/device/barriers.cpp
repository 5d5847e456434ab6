// Everything that makes threads of a block wait for each other.
#include <bit>
#include <cstring>

#include "device/memory.hpp"
#include "device/scheduler.hpp"

namespace fj::harness {
namespace {

// An mbarrier's counts of arrivals and of bytes have 20 bits.
constexpr int kMaxCount = (1 << 20) - 1;

void open(NamedBarrier& barrier) {
  barrier.arrived = 0;
  barrier.warps = 0;
  wake(barrier.waiters);
}

Mbarrier& mbarrier_at(u32 address) {
  auto& mbarriers = current_thread().block().mbarriers;
  const auto found = mbarriers.find(address);
  if (found == mbarriers.end()) {
    fault("uses the mbarrier at shared offset %u before its init", shared_offset(address));
  }
  return found->second;
}

void end_phase_if_complete(Mbarrier& barrier) {
  if (barrier.missing_arrivals != 0 || barrier.missing_bytes != 0) return;
  ++barrier.phase;
  barrier.missing_arrivals = barrier.arrivals;
  wake(barrier.waiters);
}

// True for the last lane of the warp to come.
bool join(const Thread& self, const char* operation) {
  Warp& warp = *self.warp;
  if (warp.arrived != 0 && warp.operation != operation &&
      std::strcmp(warp.operation, operation) != 0) {
    fault("calls %s while lane %d of its warp is in %s", operation, std::countr_zero(warp.arrived),
          warp.operation);
  }
  warp.operation = operation;
  warp.arrived |= 1U << self.lane();
  if (warp.arrived != ~0U) return false;
  warp.arrived = 0;
  return true;
}

}  // namespace

const u64* exchange(const char* operation, u64 value) {
  return cooperate(operation, value, nullptr);
}

const u64* cooperate(const char* operation, u64 value, void (*finish)(const u64*)) {
  const Thread& self = current_thread();
  Warp& warp = *self.warp;
  auto& values = warp.values[warp.round];
  values[self.lane()] = value;
  if (join(self, operation)) {
    if (finish != nullptr) finish(values.data());
    warp.round ^= 1;
    warp.ready = ~0U;
  }
  suspend({Wait::Kind::warp});
  return values.data();
}

void block_barrier() {
  Block& block = current_thread().block();
  NamedBarrier& barrier = block.barriers[0];
  barrier.waiters.push_back(&current_thread());
  if (++barrier.arrived == block.live_threads) open(barrier);
  suspend({Wait::Kind::barrier});
}

void leave_block_barrier() {
  Block& block = current_thread().block();
  if (block.barriers[0].arrived == block.live_threads) open(block.barriers[0]);
}

void named_barrier(int id, int threads, bool wait) {
  if (id < 1 || id > 15 || threads <= 0 || threads % kWarpSize != 0) {
    fault("uses named barrier %d with %d threads; ids are 1 to 15, and counts are whole warps", id,
          threads);
  }
  Thread& self = current_thread();
  Warp& warp = *self.warp;
  // The hardware counts whole warps, so the last lane to come arrives for all.
  if (!join(self, wait ? "named_sync" : "named_arrive")) return suspend({Wait::Kind::warp});
  NamedBarrier& barrier = warp.block->barriers[id];
  const u32 warp_bit = 1U << self.index / kWarpSize;
  if ((barrier.warps & warp_bit) != 0) fault("arrives twice in one round of named barrier %d", id);
  if (barrier.arrived > 0 && barrier.expected != threads) {
    fault("counts %d threads at named barrier %d, where others count %d", threads, id,
          barrier.expected);
  }
  barrier.warps |= warp_bit;
  barrier.expected = threads;
  barrier.arrived += kWarpSize;
  const Wait reason{Wait::Kind::barrier, static_cast<u32>(id)};
  for (int lane = 0; wait && lane < kWarpSize; ++lane) {
    warp.lanes[lane].wait = reason;
    barrier.waiters.push_back(&warp.lanes[lane]);
  }
  if (barrier.arrived == threads) open(barrier);
  if (wait) return suspend(reason);
  warp.ready = ~0U;
  preempt();
}

void mbarrier_init(u32 address, int arrivals) {
  shared_pointer(address, 8, 8);
  if (arrivals < 1 || arrivals > kMaxCount) fault("gives an mbarrier %d arrivals", arrivals);
  current_thread().block().mbarriers[address] = {arrivals, arrivals, 0, 0, {}};
}

void expect_bytes(u32 mbarrier, int bytes) {
  const int missing = mbarrier_at(mbarrier).missing_bytes += bytes;
  if (bytes < 0 || missing > kMaxCount) fault("makes an mbarrier expect %d bytes", missing);
}

void mbarrier_arrive(u32 address, int expected_bytes) {
  Mbarrier& barrier = mbarrier_at(address);
  if (barrier.missing_arrivals == 0) {
    fault("arrives at the mbarrier at shared offset %u, whose phase has all its %d arrivals",
          shared_offset(address), barrier.arrivals);
  }
  expect_bytes(address, expected_bytes);
  --barrier.missing_arrivals;
  end_phase_if_complete(barrier);
  preempt();
}

bool mbarrier_test(u32 address, u32 parity) {
  if (parity > 1) fault("waits for parity %u; it must be 0 or 1", parity);
  return mbarrier_at(address).phase % 2 != parity;
}

void mbarrier_wait(u32 address, u32 parity) {
  // As on the device, a thread that oversleeps two phases goes on waiting.
  while (!mbarrier_test(address, parity)) {
    suspend({Wait::Kind::mbarrier, address, parity}, mbarrier_at(address).waiters);
  }
}

std::function<void()> completion(u32 mbarrier, int bytes) {
  return [&barrier = mbarrier_at(mbarrier), bytes] {
    barrier.missing_bytes -= bytes;
    end_phase_if_complete(barrier);
  };
}

void set_registers(int count) {
  if (count < 24 || count > 256 || count % 8 != 0) {
    fault("asks for %d registers; it must be a multiple of 8 from 24 to 256", count);
  }
  exchange("a change of registers", 0);
  Warp& warp = *current_thread().warp;
  Block& block = *warp.block;
  while (count - warp.registers > block.free_registers) {
    suspend({Wait::Kind::registers}, block.register_waiters);
  }
  block.free_registers -= count - warp.registers;
  warp.registers = count;
  wake(block.register_waiters);
}

}  // namespace fj::harness
