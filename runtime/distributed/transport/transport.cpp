#include "runtime/distributed/transport/transport.hpp"

#include <cstring>
#include <thread>

#include "runtime/distributed/schedule/token_map.hpp"
#include "support/fail.hpp"

namespace flashjit::distributed::detail {
namespace {

using Clock = std::chrono::steady_clock;

constexpr double kLongestTimeoutSeconds = 1e8;
/// Most waits are short, and a sleep lasts longer than asked, so polling spins first.
constexpr std::chrono::microseconds kSpinTime{500};
constexpr std::chrono::microseconds kPollInterval{50};

}  // namespace

Transport::Transport(const Engine& engine, int rank, int ranks, const CommunicatorOptions& options)
    : engine_(engine), rank_(rank), ranks_(ranks) {
  check_rank(rank, ranks);
  set_timeout(options.timeout_seconds);
  if (const Streams* streams = device().streams()) stream_ = streams->create_stream(true);
  alarm_ = std::make_shared<Alarm>(device(), rank);
  notes_ = device().allocate((ranks + 1) * sizeof(fj::Note));
  device().watch(alarm_);
}

void Transport::set_timeout(double seconds) {
  const bool sensible = seconds > 0 && seconds <= kLongestTimeoutSeconds;
  if (!sensible) {
    fail("timeout_seconds is {}; it must be above 0 and at most {}", seconds,
         kLongestTimeoutSeconds);
  }
  timeout_seconds_ = seconds;
}

std::unique_lock<std::mutex> Transport::acquire() {
  std::unique_lock lock(mutex_);
  guard([&] { alarm_->check(); });
  return lock;
}

void Transport::guard(const std::function<void()>& communication) {
  try {
    communication();
  } catch (const std::exception& error) {
    const bool is_first = alarm_->raise(error.what(), true);
    abort(alarm_->cause());
    if (!is_first) alarm_->report_fault();  // this error is only its consequence
    throw;
  }
}

void Transport::await(const std::function<bool()>& done, std::string_view what) {
  const Clock::time_point spin_end = Clock::now() + kSpinTime;
  const Clock::time_point end = deadline();
  while (true) {
    // A fault can also end the work, so it is looked for after the work is found done.
    const bool finished = done();
    alarm_->check();
    poll();
    if (finished) return;
    const Clock::time_point now = Clock::now();
    if (now > end) time_out(what);
    if (now < spin_end) {
      std::this_thread::yield();
    } else {
      std::this_thread::sleep_for(kPollInterval);
    }
  }
}

void Transport::all_gather(const void* mine, void* all, std::size_t bytes) {
  const auto slot = [&](int rank) { return static_cast<std::byte*>(all) + rank * bytes; };
  std::memcpy(slot(rank_), mine, bytes);
  std::vector<Message> sends;
  std::vector<Message> receives;
  for (int peer = 0; peer < ranks_; ++peer) {
    if (peer == rank_) continue;
    sends.push_back({peer, slot(rank_), bytes});
    receives.push_back({peer, slot(peer), bytes});
  }
  if (!sends.empty()) exchange_on_host(sends, receives);
}

void Transport::enqueue_gather(const void* /*mine*/, void* /*all*/, std::size_t /*bytes*/,
                               Stream /*stream*/) {
  fail<InternalError>("this transport gathers only on the host");
}

Clock::time_point Transport::deadline() const {
  return Clock::now() + std::chrono::duration_cast<Clock::duration>(
                            std::chrono::duration<double>(timeout_seconds()));
}

void Transport::time_out(std::string_view what) const {
  fail<PlatformError>(
      "rank {} of {} timed out after {} s waiting for {}. A rank has died, hangs or skipped this "
      "call; if it is only slow, raise the communicator's timeout",
      rank_, ranks_, timeout_seconds(), what);
}

}  // namespace flashjit::distributed::detail
