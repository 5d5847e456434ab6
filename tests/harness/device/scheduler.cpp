#include "device/scheduler.hpp"

#include <sys/mman.h>

#include <algorithm>
#include <bit>
#include <boost/context/detail/fcontext.hpp>
#include <cstdarg>
#include <cstdio>
#include <cstring>
#include <new>

#include "device/memory.hpp"
#include "device/report.hpp"

namespace fj::harness {

Running running;

namespace {

// Boost's fiber class unwinds a stack that is given up, and kernels cannot be unwound.
namespace fibers = boost::context::detail;

// The odd size spreads the tops of the stacks over the cache's sets.
constexpr Address kStackBytes = 128 * 1024 + 17 * 64;
// Shared memory, with room on both sides in which an overrun is recognised, and then the stacks.
constexpr Address kSlotBytes = 3 * kMaxSharedBytes + kMaxThreads * kStackBytes;
// Polling counts as a deadlock after this many rounds in which nothing else could run.
constexpr int kMaxIdleRounds = 1000;

struct Deferred {
  u32 priority;
  Thread* thread;
  std::function<void()> action;
};

// Whatever has the highest priority runs, and priorities change only now and then. So some warps
// run far ahead of others, which a fair random choice would hardly ever let happen.
struct Grid {
  const Launch* launch = nullptr;
  u64 random = 0;
  std::vector<Block> resident;
  int next_block = 0;
  std::vector<Deferred> deferred;
  Waiters sleepers;
  int idle_rounds = 0;
  Thread* thread = nullptr;
  void* host = nullptr;
  Trace* wanted_trace = nullptr;
  std::string report;
} grid;

char* slot_memory(std::size_t slot) {
  static std::vector<char*> slots;
  while (slots.size() <= slot) {
    void* memory = mmap(nullptr, kSlotBytes, PROT_READ | PROT_WRITE,
                        MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE | MAP_STACK, -1, 0);
    if (memory == MAP_FAILED) throw std::bad_alloc();
    slots.push_back(static_cast<char*>(memory));
  }
  return slots[slot];
}

void act_for(Thread& thread) {
  grid.thread = &thread;
  const Block& block = thread.block();
  running = {thread.index, block.index, grid.launch->blocks, thread.stack, block.shared};
}

void store_origin(fibers::transfer_t origin) { *static_cast<void**>(origin.data) = origin.fctx; }
void jump(void*& from, void* to) {
  store_origin(fibers::jump_fcontext(to, static_cast<void*>(&from)));
}

void resume_in(Warp& warp, void*& from) {
  const int first = static_cast<int>(random_bits() % kWarpSize);
  const int lane = (std::countr_zero(std::rotr(warp.ready, first)) + first) % kWarpSize;
  warp.ready &= ~(1U << lane);
  Thread& next = warp.lanes[lane];
  act_for(next);
  if (&next.context != &from) jump(from, next.context);
}

// The host's loop chooses the next warp, unless this one can simply go on.
void yield(bool stay_in_warp) {
  Thread& self = *grid.thread;
  if (stay_in_warp && self.warp->ready != 0) {
    resume_in(*self.warp, self.context);
  } else {
    jump(self.context, grid.host);
  }
  if (grid.wanted_trace != nullptr) {
    *grid.wanted_trace = capture_trace();
    jump(self.context, grid.host);
  }
}

void thread_main(fibers::transfer_t origin) {
  store_origin(origin);
  grid.launch->entry->call(grid.launch->parameters);
  Thread& self = *grid.thread;
  finish_stores();
  if (!self.copies.empty()) fault("ends with a copy_async in flight");
  self.finished = true;
  if (--self.block().live_threads == 0) {
    finish_products();
    if (self.block().loads_in_flight > 0) fault("ends its block with a tma_load in flight");
  }
  leave_block_barrier();
  yield(true);
}

void start_block(Block& block, char* memory) {
  const Launch& launch = *grid.launch;
  block = {};
  block.index = grid.next_block++;
  block.live_threads = launch.threads;
  block.shared = {reinterpret_cast<Address>(memory + kMaxSharedBytes),
                  static_cast<Address>(launch.shared_bytes)};
  std::memset(memory + kMaxSharedBytes, kGarbage, block.shared.bytes);
  block.threads.resize(launch.threads);
  block.warps.resize((launch.threads + kWarpSize - 1) / kWarpSize);
  block.warpgroups.resize(launch.threads / kWarpgroupSize);
  for (int i = 0; i < launch.threads; ++i) {
    Thread& thread = block.threads[i];
    Warp& warp = block.warps[i / kWarpSize];
    if (i % kWarpSize == 0) {
      warp.block = &block;
      warp.lanes = &thread;
      warp.priority = random_bits();
      warp.registers = std::min(65536 / launch.entry->max_threads / 8 * 8, 256);
    }
    char* stack = memory + 3 * kMaxSharedBytes + i * kStackBytes;
    thread.warp = &warp;
    thread.index = i;
    thread.stack = {reinterpret_cast<Address>(stack), kStackBytes};
    thread.context = fibers::make_fcontext(stack + kStackBytes, kStackBytes, thread_main);
    warp.ready |= 1U << thread.lane();
  }
  grid.idle_rounds = 0;
}

Warp* most_urgent_warp() {
  Warp* best = nullptr;
  for (std::size_t slot = 0; slot < grid.resident.size(); ++slot) {
    Block& block = grid.resident[slot];
    if (block.live_threads == 0 && grid.next_block < grid.launch->blocks) {
      start_block(block, slot_memory(slot));
    }
    for (Warp& warp : block.warps) {
      if (warp.ready != 0 && (best == nullptr || warp.priority > best->priority)) best = &warp;
    }
  }
  return best;
}

// False when nothing can run any more.
bool step() {
  Warp* warp = most_urgent_warp();
  const auto deferred = std::ranges::max_element(grid.deferred, {}, &Deferred::priority);
  if (deferred != grid.deferred.end() && (warp == nullptr || deferred->priority > warp->priority)) {
    const Deferred due = std::move(*deferred);
    grid.deferred.erase(deferred);
    act_for(*due.thread);
    due.action();
  } else if (warp != nullptr) {
    if (random_bits() % 4 == 0) warp->priority = random_bits();
    resume_in(*warp, grid.host);
  } else if (!grid.sleepers.empty() && ++grid.idle_rounds < kMaxIdleRounds) {
    wake(grid.sleepers);
  } else {
    return false;
  }
  return true;
}

Trace trace_of(Thread& thread) {
  Trace trace;
  grid.wanted_trace = &trace;
  jump(grid.host, thread.context);
  grid.wanted_trace = nullptr;
  return trace;
}

}  // namespace

std::string run(const Launch& launch) {
  grid = {};
  grid.launch = &launch;
  grid.random = launch.seed;
  grid.resident.resize(std::min(launch.blocks, launch.multiprocessors));
  while (grid.report.empty() && step()) {
  }
  const auto is_live = [](const Block& block) { return block.live_threads > 0; };
  if (grid.report.empty() && std::ranges::any_of(grid.resident, is_live)) {
    grid.report = describe_deadlock(launch, grid.resident, trace_of);
  }
  return grid.report;
}

// Only a thread can fault: what is deferred was checked when it was issued.
void fault(const char* format, ...) {
  std::array<char, 512> text{};
  va_list arguments;
  va_start(arguments, format);
  std::vsnprintf(text.data(), text.size(), format, arguments);
  va_end(arguments);
  grid.report = describe_fault(*grid.launch, *grid.thread, text.data(), capture_trace());
  jump(grid.thread->context, grid.host);
  __builtin_unreachable();
}

const Launch& current_launch() { return *grid.launch; }
Thread& current_thread() { return *grid.thread; }

u32 random_bits() {
  grid.random = grid.random * 6364136223846793005U + 1442695040888963407U;  // Knuth's MMIX
  return static_cast<u32>(grid.random >> 32);
}

void suspend(const Wait& wait) {
  grid.thread->wait = wait;
  yield(true);
}

void suspend(const Wait& wait, Waiters& waiters) {
  waiters.push_back(grid.thread);
  suspend(wait);
}

void wake(Waiters& waiters) {
  for (const Thread* thread : waiters) thread->warp->ready |= 1U << thread->lane();
  waiters.clear();
}

void preempt() {
  Thread& self = *grid.thread;
  self.warp->ready |= 1U << self.lane();
  yield(false);
}

void defer(std::function<void()> action) {
  // Every other one waits until no warp can go on without it.
  const u32 priority = random_bits() >> (random_bits() % 2 * 24);
  grid.deferred.push_back({priority, grid.thread, std::move(action)});
}

void sleep() { suspend({Wait::Kind::poll}, grid.sleepers); }

void publish() {
  grid.idle_rounds = 0;
  wake(grid.sleepers);
  preempt();
}

}  // namespace fj::harness
