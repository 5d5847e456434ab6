#pragma once

#include <atomic>
#include <cstdint>

namespace flashjit::detail {

/// Threads that start on first need and then wait for work. Many callers may use one pool at once,
/// and the child of a fork starts threads of its own.
class ThreadPool {
 public:
  /// `threads` counts the caller; 0 is one for each core that the process may use.
  explicit ThreadPool(int threads);
  ~ThreadPool();
  ThreadPool(const ThreadPool&) = delete;
  ThreadPool& operator=(const ThreadPool&) = delete;

  [[nodiscard]] int threads() const { return threads_; }

  /// Calls `body(task, worker)` for each task in [0, num_tasks), and rethrows the first exception.
  /// Calls that overlap have different `worker`s, all below both `threads()` and `num_tasks`.
  template <class Body>
  void run(std::int64_t num_tasks, const Body& body) {
    run_erased(num_tasks, &body, [](const void* erased, std::int64_t task, int worker) {
      (*static_cast<const Body*>(erased))(task, worker);
    });
  }

 private:
  using Invoke = void (*)(const void* body, std::int64_t task, int worker);
  struct Job;
  class Crew;

  void run_erased(std::int64_t num_tasks, const void* body, Invoke invoke);
  Crew& crew();

  int threads_;
  std::atomic<Crew*> crew_ = nullptr;
};

}  // namespace flashjit::detail
