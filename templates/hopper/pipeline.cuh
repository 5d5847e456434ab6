// A block's warp roles and the barriers between them. The first warpgroup produces: a warp
// schedules, one or two load, and the last ones may assist. Then come the consumers, with 64 rows
// each, and perhaps a whole warpgroup that assists.
#pragma once

#include "hopper/parameters.cuh"
#include "hopper/scheduler.cuh"
#include "ptx/tma.cuh"

namespace fj {

constexpr int kGroupThreads = 128;
constexpr int kGroupWarps = 4;
constexpr int kGroupRows = 64;

// Guards buffers that are filled and used in turn; `n` counts the fillings.
template <int Stages>
class Ring {
 public:
  FJ_DEVICE void init(int filling_arrivals, int using_warps) {
    for (int stage = 0; stage < Stages; ++stage) {
      full_[stage].init(filling_arrivals);
      empty_[stage].init(using_warps);
    }
  }

  // The tensor cores keep shared memory so busy that even a wait that need not wait is slow. So a
  // consumer asks early, does something else, and passes the answer to `acquire` or `wait`.
  FJ_DEVICE bool is_free(u32 n) { return empty_[n % Stages].test(n / Stages % 2 ^ 1); }
  FJ_DEVICE bool is_full(u32 n) { return full_[n % Stages].test(n / Stages % 2); }

  // Waits until the buffer is free, and returns the barrier that will say that it is full.
  FJ_DEVICE Barrier& acquire(u32 n, bool was_free = false) {
    if (!was_free) empty_[n % Stages].wait(n / Stages % 2 ^ 1);
    return full_[n % Stages];
  }
  FJ_DEVICE void wait(u32 n, bool was_full = false) {
    if (!was_full) full_[n % Stages].wait(n / Stages % 2);
  }
  // The whole warp calls.
  FJ_DEVICE void release(u32 n) { arrive_as_warp(empty_[n % Stages]); }

  FJ_DEVICE void release_if(bool condition, u32 n) {
    arrive_as_warp(empty_[n % Stages], condition);
  }

  FJ_DEVICE static void arrive_as_warp(Barrier& barrier, bool condition = true) {
    sync_warp();
    if (condition & (lane_index() == 0)) barrier.arrive();
  }

 private:
  Barrier full_[Stages];
  Barrier empty_[Stages];
};

// Has the consumers issue their products one after another, so that the tensor cores serve one
// while the others are at their exponentials.
class PingPong {
 public:
  FJ_DEVICE explicit PingPong(int group) : group_(group) {
    if (group + 1 == Config::kConsumers) pass();
  }

  FJ_DEVICE void take() const {
    if (Config::kConsumers > 1) named_sync(1 + group_, 2 * kGroupThreads);
  }
  FJ_DEVICE void pass() const {
    if (Config::kConsumers > 1)
      named_arrive(group_ + 1 == Config::kConsumers ? 1 : group_ + 2, 2 * kGroupThreads);
  }

 private:
  const int group_;
};

// A block of two warpgroups has all the registers that a thread can use from the start.
constexpr bool kMovesRegisters = Config::kConsumers > 1 || Config::kAssistantWarps == kGroupWarps;

// `Kernel` has a Storage with `schedule` and init(), a function for each role, and perhaps
// on_draw() for the scheduler to call.
template <class Kernel, class Parameters>
FJ_DEVICE void run_roles(const Parameters& p, const Bindings& bindings) {
  using Storage = typename Kernel::Storage;
  static_assert(sizeof(Storage) + Config::kStagingBytes <= Config::kSharedBytes);
  static_assert(sizeof(Parameters) == Config::kParameterBytes, "host and device disagree");
  Storage& shared = shared_storage<Storage>();
  if (thread_index() == 0) {
    shared.schedule.steps.init();
    shared.init();
    fence_async_proxy();
  } else if (const u32 map = thread_index() - kWarpThreads; map < Parameters::kMaps) {
    prefetch_map((&p.q_map)[map]);
  } else if (Config::kDecode && thread_index() / kWarpThreads == 2) {
    prefetch_indices(p.walk);
  }
  wait_for_previous_kernel();
  sync_block();

  // The shuffle tells the assembler that the whole warp has the same value.
  const int warp = shuffle(thread_index() / kWarpThreads, 0);
  const int group = warp / kGroupWarps - 1;
  if (group < 0) {
    if (kMovesRegisters) shrink_registers<Config::kProducerRegisters>();
    // Ahead of the consumers' code it would keep the assembler from using uniform registers there.
    survey_batch(p.walk, bindings, shared.schedule.draft);
    if (warp == 0) {
      Scheduler(p, bindings, shared.schedule).run([&](int work_index, const Step* item) {
        if constexpr (requires { Kernel::on_draw; }) Kernel::on_draw(p, work_index, item);
      });
      // Any sooner, and its blocks would sit on the multiprocessors that are left free for NCCL.
      end_walk();
      check_indices(p.walk);  // while the others finish
    } else if (warp <= Config::kLoaderWarps) {
      Kernel::load(p, bindings, shared);
    } else if constexpr (Config::kAssistantWarps % kGroupWarps != 0) {
      const int assistant = warp - (kGroupWarps - Config::kAssistantWarps);
      if (assistant >= 0) Kernel::assist(p, shared, assistant);
    }
  } else if (Config::kAssistantWarps != kGroupWarps || group < Config::kConsumers) {
    if (kMovesRegisters) grow_registers<Config::kConsumerRegisters>();
    Kernel::consume(p, bindings, shared, group);
  } else if constexpr (Config::kAssistantWarps == kGroupWarps) {
    if (kMovesRegisters) shrink_registers<Config::kAssistantRegisters>();
    Kernel::assist(p, shared, warp % kGroupWarps);
  }
}

}  // namespace fj
