#include "support/thread_pool.hpp"

#include <sched.h>
#include <unistd.h>

#include <algorithm>
#include <condition_variable>
#include <exception>
#include <memory>
#include <mutex>
#include <system_error>
#include <thread>
#include <vector>

#include "support/fail.hpp"

namespace flashjit::detail {
namespace {

int usable_cores() {
  cpu_set_t cores;
  if (sched_getaffinity(0, sizeof(cores), &cores) == 0) return CPU_COUNT(&cores);
  return static_cast<int>(std::max(1U, std::thread::hardware_concurrency()));
}

}  // namespace

struct ThreadPool::Job {
  std::int64_t num_tasks;
  const void* body;
  Invoke invoke;
  int max_workers;
  int num_joined = 1;  // the caller is worker 0; this and the next are under the crew's mutex
  int num_helping = 0;
  std::atomic<std::int64_t> next_task = 0;
  std::atomic_flag failed{};
  std::exception_ptr error{};

  void work(int worker) {
    try {
      for (std::int64_t task = next_task++; task < num_tasks; task = next_task++) {
        invoke(body, task, worker);
      }
    } catch (...) {
      next_task = num_tasks;
      if (!failed.test_and_set()) error = std::current_exception();
    }
  }
};

/// The threads of one process.
class ThreadPool::Crew {
 public:
  Crew() = default;
  Crew(const Crew&) = delete;
  Crew& operator=(const Crew&) = delete;

  ~Crew() {
    {
      const std::scoped_lock lock(mutex_);
      stopping_ = true;
    }
    posted_.notify_all();
    for (std::thread& thread : threads_) thread.join();
  }

  [[nodiscard]] bool in_this_process() const { return process_ == getpid(); }

  void run(Job& job) {
    std::unique_lock lock(mutex_);
    hire(job.max_workers - 1);
    open_jobs_.push_back(&job);
    lock.unlock();
    for (int i = 1; i < job.max_workers; ++i) posted_.notify_one();
    job.work(0);
    lock.lock();
    std::erase(open_jobs_, &job);
    left_.wait(lock, [&] { return job.num_helping == 0; });
  }

 private:
  void hire(int count) {
    try {
      while (std::ssize(threads_) < count) threads_.emplace_back([this] { help(); });
    } catch (const std::system_error& error) {
      fail<PlatformError>("cannot start {} threads ({}); ask for fewer with cpu_threads", count + 1,
                          error.what());
    }
  }

  void help() {
    std::unique_lock lock(mutex_);
    while (true) {
      posted_.wait(lock, [&] { return stopping_ || !open_jobs_.empty(); });
      if (stopping_) return;
      Job& job = *open_jobs_.front();
      const int worker = job.num_joined++;
      if (job.num_joined == job.max_workers) std::erase(open_jobs_, &job);
      ++job.num_helping;
      lock.unlock();
      job.work(worker);
      lock.lock();
      if (--job.num_helping == 0) left_.notify_all();
    }
  }

  pid_t process_ = getpid();
  std::mutex mutex_;
  std::condition_variable posted_;
  std::condition_variable left_;
  std::vector<Job*> open_jobs_;
  std::vector<std::thread> threads_;
  bool stopping_ = false;
};

ThreadPool::ThreadPool(int threads) : threads_(threads > 0 ? threads : usable_cores()) {}

ThreadPool::~ThreadPool() {
  const Crew* crew = crew_;
  if (crew != nullptr && crew->in_this_process()) delete crew;
}

ThreadPool::Crew& ThreadPool::crew() {
  Crew* current = crew_;
  if (current != nullptr && current->in_this_process()) return *current;
  // A parent's crew is abandoned: its threads do not exist here, and one may hold its mutex.
  auto fresh = std::make_unique<Crew>();
  return crew_.compare_exchange_strong(current, fresh.get()) ? *fresh.release() : *current;
}

void ThreadPool::run_erased(std::int64_t num_tasks, const void* body, Invoke invoke) {
  Job job{num_tasks, body, invoke, static_cast<int>(std::min<std::int64_t>(threads_, num_tasks))};
  if (job.max_workers > 1) {
    crew().run(job);
  } else {
    job.work(0);
  }
  if (job.error) std::rethrow_exception(job.error);
}

}  // namespace flashjit::detail
