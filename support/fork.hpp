#pragma once

#include <atomic>
#include <memory>
#include <mutex>

/// The child of a fork has only the thread that forked, so what another thread had locked or half
/// made would stay so for ever.
namespace flashjit::detail {

/// A fork waits while any other thread has one of these. So its holder must not log, which calls
/// the program's code, nor wait for a thread that has yet to get one.
class ForkGuard {
 public:
  ForkGuard() { enter(); }
  ~ForkGuard() { leave(); }
  ForkGuard(const ForkGuard&) = delete;
  ForkGuard& operator=(const ForkGuard&) = delete;

 private:
  friend class Mutex;
  static void enter();
  static void leave();
};

/// A mutex that no child finds locked, since its holder has a ForkGuard.
class Mutex {
 public:
  void lock() {
    ForkGuard::enter();
    mutex_.lock();
  }
  void unlock() {
    mutex_.unlock();
    ForkGuard::leave();
  }

 private:
  std::mutex mutex_;
};

/// The one value of this lambda, in place of a local static, whose first use takes a lock. Threads
/// that come at once may each call it. Never destroyed: threads may run on while the program exits.
template <class Make>
auto& once(const Make& make) {
  using Value = decltype(make());
  static constinit std::atomic<Value*> kept = nullptr;
  Value* value = kept.load(std::memory_order_acquire);
  if (value != nullptr) return *value;
  std::unique_ptr<Value> made(new Value(make()));
  return kept.compare_exchange_strong(value, made.get()) ? *made.release() : *value;
}

}  // namespace flashjit::detail
