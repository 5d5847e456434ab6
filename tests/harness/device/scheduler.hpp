// Runs a grid's threads as fibers, in an order that follows a seed. One launch runs at a time.
#pragma once

#include <functional>
#include <string>

#include "device/state.hpp"

namespace fj::harness {

struct Launch {
  std::string kernel;
  std::string file;  ///< the shared object, for looking up source lines
  Range image;       ///< where that is loaded
  const Entry* entry;
  void** parameters;
  int blocks;
  int threads;
  int shared_bytes;
  int multiprocessors;
  u64 seed;
};

/// Returns the report of a fault or a deadlock, or nothing if the kernel ran to its end.
std::string run(const Launch& launch);

const Launch& current_launch();
Thread& current_thread();
u32 random_bits();

/// Runs other threads until this one is woken.
void suspend(const Wait& wait);
void suspend(const Wait& wait, Waiters& waiters);
void wake(Waiters& waiters);
/// May run other threads first. Called after a thread has let others go on.
void preempt();
/// Runs `action` at some later time, on behalf of this thread.
void defer(std::function<void()> action);

}  // namespace fj::harness
