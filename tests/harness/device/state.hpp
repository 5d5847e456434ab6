// The state of a resident block.
#pragma once

#include <array>
#include <cstdint>
#include <deque>
#include <functional>
#include <map>
#include <vector>

#include "harness/machine.cuh"

namespace fj::harness {

constexpr int kWarpSize = 32;
constexpr int kWarpgroupSize = 128;
constexpr int kMaxThreads = 1024;

struct Block;
struct Thread;
using Waiters = std::vector<Thread*>;

/// What a suspended thread waits for.
struct Wait {
  enum class Kind : std::uint8_t { warp, barrier, mbarrier, registers, product, poll };
  Kind kind = Kind::warp;
  u32 object = 0;  ///< a barrier's id, or an mbarrier's address
  u32 parity = 0;
};

/// A bulk copy from shared memory, which has not yet reached global memory.
struct Store {
  enum class Stage : std::uint8_t { issued, committed, read };
  Stage stage;
  u32 source;
  std::vector<char> data;  ///< the source when the copy was issued
  std::function<void(const char* data)> write;
};

/// A copy to shared memory by one thread, which has not yet landed.
struct AsyncCopy {
  void* target;
  int bytes;
  int group;
  std::array<char, 16> data;
};

struct Warp {
  Block* block = nullptr;
  Thread* lanes = nullptr;
  u32 ready = 0;  ///< a bit for each lane that can run
  u32 priority = 0;
  int registers = 0;

  const char* operation = nullptr;  ///< of the exchange that `arrived` lanes wait in
  u32 arrived = 0;
  /// Two sets, since a lane may enter the next exchange while others still read this one.
  std::array<std::array<u64, kWarpSize>, 2> values{};
  int round = 0;
};

struct Thread {
  Warp* warp = nullptr;
  int index = 0;
  void* context = nullptr;
  Range stack{};
  bool finished = false;
  Wait wait;
  std::vector<Store> stores;
  std::vector<AsyncCopy> copies;
  int copy_groups = 0;  ///< committed so far

  bool fenced = false;
  int products_issued = 0;
  int product_waits = 0;
  std::vector<int> product_groups;  ///< `products_issued` at each commit not yet waited for

  [[nodiscard]] int lane() const { return index % kWarpSize; }
  [[nodiscard]] Block& block() const { return *warp->block; }
};

/// Eight 16-bit numbers that are adjacent in shared memory.
using Chunk = std::array<std::uint16_t, 8>;

/// A wgmma in flight, with its operands as they were when it was issued.
struct PendingProduct {
  Product shape;
  int issued;  ///< by how many threads
  int waits_before;
  u32 warps_seen;
  std::array<float*, kWarpgroupSize> d;
  std::array<const u32*, kWarpgroupSize> a_registers;
  std::array<Chunk, kWarpgroupSize> a;  ///< each thread's registers, or 32 chunks for each warp
  std::array<Chunk, 512> b;
};

struct Warpgroup {
  int completed = 0;
  std::deque<PendingProduct> pending;
  Waiters waiters;
};

struct NamedBarrier {
  int expected = 0;
  int arrived = 0;
  u32 warps = 0;
  Waiters waiters;
};

struct Mbarrier {
  int arrivals = 0;
  int missing_arrivals = 0;
  int missing_bytes = 0;
  u32 phase = 0;
  Waiters waiters;
};

struct Block {
  int index = 0;
  int live_threads = 0;
  int loads_in_flight = 0;
  Range shared{};
  std::vector<Thread> threads;
  std::vector<Warp> warps;
  std::vector<Warpgroup> warpgroups;
  std::array<NamedBarrier, 16> barriers;  ///< the first is the whole block's
  std::map<u32, Mbarrier> mbarriers;
  int free_registers = 0;
  Waiters register_waiters;
};

/// As `exchange`, and the last lane to come first calls `finish`, if given, with the 32 values.
const u64* cooperate(const char* operation, u64 value, void (*finish)(const u64*));

void expect_bytes(u32 mbarrier, int bytes);
/// The action that counts a copy's bytes on an mbarrier.
std::function<void()> completion(u32 mbarrier, int bytes);

// Called when a thread ends; the last only for a block's last thread.
void leave_block_barrier();
void finish_stores();
void finish_products();

}  // namespace fj::harness
