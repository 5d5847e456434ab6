#include "support/fork.hpp"

#include <pthread.h>
#include <unistd.h>

namespace flashjit::detail {
namespace {

// Counters and polling, since a child could not reset a lock that threads were waiting on.
std::atomic<int> guarded_threads = 0;
std::atomic<int> waiting_forks = 0;
thread_local int own_guards = 0;

void wait_for_zero(const std::atomic<int>& count) {
  while (count != 0) usleep(100);
}

// A fork from within a guard, as by a signal handler, would wait for itself.
void before_fork() {
  ++waiting_forks;
  if (own_guards == 0) wait_for_zero(guarded_threads);
}

void in_parent() { --waiting_forks; }

void in_child() {
  waiting_forks = 0;
  guarded_threads = own_guards > 0 ? 1 : 0;
}

[[gnu::constructor]] void watch_forks() { pthread_atfork(before_fork, in_parent, in_child); }

}  // namespace

void ForkGuard::enter() {
  // A fork goes first, or threads that compile in turns could keep it waiting for ever.
  while (own_guards == 0) {
    ++guarded_threads;
    if (waiting_forks == 0) break;
    --guarded_threads;
    wait_for_zero(waiting_forks);
  }
  ++own_guards;
}

void ForkGuard::leave() {
  if (--own_guards == 0) --guarded_threads;
}

}  // namespace flashjit::detail
