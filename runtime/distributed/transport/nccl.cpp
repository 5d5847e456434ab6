// Calls only enqueue, on the caller's thread and so in the program's order, which is what NCCL asks
// of communicators that share a device. A watchdog aborts the communicator if one of them is stuck.
// It is a blocking one, since the other kind starts a thread for each launch, but
// NCCL_COMM_BLOCKING overrules that, so every call is followed by a poll.
#include <algorithm>
#include <cstring>
#include <future>
#include <optional>
#include <set>
#include <thread>
#include <utility>

#include "runtime/distributed/transport/nccl_api.hpp"
#include "runtime/distributed/transport/transport.hpp"
#include "runtime/distributed/transport/watchdog.hpp"
#include "support/fail.hpp"
#include "support/log.hpp"

namespace flashjit::distributed::detail {
namespace {

using Clock = std::chrono::steady_clock;
using Seconds = std::chrono::duration<double>;

/// Closing waits for the peers too, but a program that is ending should not wait long.
constexpr Seconds kLongestClose{10};
/// A thread that stays inside NCCL for longer is stuck there, and only an abort gets it out.
constexpr std::chrono::seconds kLongestLaunch{1};
constexpr std::size_t kGreetingBytes = 16;

/// NCCL works on the device whose context is current.
class ContextScope {
 public:
  explicit ContextScope(const Device& device) {
    if (const Streams* streams = device.streams()) scope_.emplace(streams->gpu());
  }

 private:
  std::optional<Gpu::Scope> scope_;
};

/// False if `call` has not returned in time. What it uses must then stay alive.
bool call_within(Seconds limit, const Engine& engine, std::function<void()> call) {
  std::packaged_task<void()> task([engine, call = std::move(call)] {
    const ContextScope scope(*device_of(engine));
    call();
  });
  std::future<void> result = task.get_future();
  std::thread thread(std::move(task));
  if (result.wait_for(limit) != std::future_status::ready) {
    thread.detach();
    return false;
  }
  thread.join();
  result.get();
  return true;
}

class NcclTransport final : public Transport {
 public:
  NcclTransport(const Engine& engine, int rank, int ranks, const CommunicatorOptions& options)
      : Transport(engine, rank, ranks, options),
        api_(nccl::api()),
        wanted_multiprocessors_(options.multiprocessors),
        multiprocessors_(nccl::multiprocessors_for(options.multiprocessors)),
        scratch_(device().allocate((ranks + 1) * kMaxGatherBytes)),
        done_(device()) {}
  NcclTransport(const NcclTransport&) = delete;
  NcclTransport& operator=(const NcclTransport&) = delete;

  /// A send is done on the GPU before its bytes have left the host, so aborting could lose them.
  ~NcclTransport() override {
    try {
      if (comm_ != nullptr) await_stream("its last calls");
      watchdog_.reset();
      if (comm_ != nullptr) close();
    } catch (const std::exception& error) {
      if (alarm().is_raised()) warn_unless_silenced(error.what());
      log(LogLevel::info, "closing a NCCL communicator: {}", error.what());
    }
    watchdog_.reset();
    if (comm_ != nullptr) alarm().raise("the communicator was closed", true);
    release(api_.abort);
  }

  void open(const UniqueId& id) {
    guard([&] {
      const auto made = std::make_shared<nccl::Comm>();
      const auto join = [&api = api_, made, id, rank = rank(), ranks = ranks(),
                         most = multiprocessors_] {
        nccl::Config config;
        config.blocking = 1;
        config.max_blocks = most;
        config.cluster_size = 0;  // a cluster needs its free multiprocessors next to each other
        nccl::check(api.init(made.get(), ranks, {id}, rank, &config), "joining the other ranks");
      };
      if (!call_within(Seconds(timeout_seconds()), engine(), join)) time_out("all ranks to join");
      comm_ = *made;
      await([&] { return is_settled(); }, "all ranks to join");
    });
    // NCCL has now copied its configuration files into the environment.
    multiprocessors_ =
        std::max(multiprocessors_, nccl::multiprocessors_for(wanted_multiprocessors_));
    if (rank() == 0) nccl::warn_of_environment();
    watchdog_.emplace([this] { return patrol(); });
  }

  /// Rank 0's id, by way of the caller's communicator, which may be a blocking one. If this
  /// throws, the transport must not be destroyed.
  UniqueId share_id(nccl::Comm borrowed) {
    const UniqueId mine = rank() == 0 ? make_unique_id() : UniqueId{};
    upload(mine.data(), mine.size());
    const auto gather = [this, borrowed] {
      nccl::check(
          api_.all_gather(slot(-1), slot(0), sizeof(UniqueId), nccl::kUint8, borrowed, stream()),
          "sharing an id over the caller's communicator");
    };
    if (!call_within(Seconds(timeout_seconds()), engine(), gather)) time_out("all ranks to join");
    await([&] { return nccl::settled(borrowed); }, "all ranks to join");
    done_.record(stream());
    await([&] { return nccl::settled(borrowed) && done_.reached(); }, "all ranks to join");
    UniqueId id{};
    download(id.data(), id.size());
    return id;
  }

  void exchange(Messages sends, Messages receives, Stream stream) override {
    launch([&](nccl::Comm comm) {
      nccl::check(api_.group_start(), "starting a group");
      try {
        for (const auto& [peer, data, bytes] : sends) {
          nccl::check(api_.send(data, bytes, nccl::kUint8, peer, comm, stream), "sending");
        }
        for (const auto& [peer, data, bytes] : receives) {
          nccl::check(api_.receive(data, bytes, nccl::kUint8, peer, comm, stream), "receiving");
        }
      } catch (const std::exception&) {
        api_.group_end();  // or this thread's later NCCL calls would join the group
        throw;
      }
      nccl::check(api_.group_end(), "launching a group");
    });
  }

  [[nodiscard]] bool only_enqueues() const override { return ranks() > 1; }

  void enqueue_gather(const void* mine, void* all, std::size_t bytes, Stream stream) override {
    launch([&](nccl::Comm comm) {
      nccl::check(api_.all_gather(mine, all, bytes, nccl::kUint8, comm, stream), "gathering");
    });
  }

  void all_gather(const void* mine, void* all, std::size_t bytes) override {
    await_stream("its earlier calls");  // the upload would wait for them without a limit
    upload(mine, bytes);
    enqueue_gather(slot(-1), slot(0), bytes, stream());
    await_stream("the other ranks to make the same call");
    download(all, bytes * ranks());
  }

  /// NCCL connects two ranks, and allocates for it, at their first message.
  void connect(std::span<const int> targets, std::span<const int> sources) override {
    std::vector<Message> sends;
    std::vector<Message> receives;
    for (const int peer : targets) {
      if (targets_.insert(peer).second) sends.push_back({peer, slot(-1), kGreetingBytes});
    }
    for (const int peer : sources) {
      if (sources_.insert(peer).second) receives.push_back({peer, slot(peer), kGreetingBytes});
    }
    if (sends.empty() && receives.empty()) return;
    exchange(sends, receives, stream());
    await_stream("its peers to connect");
  }

  [[nodiscard]] int multiprocessors() const override {
    return ranks() > 1 && device().streams() != nullptr ? multiprocessors_ : 0;
  }

 private:
  void poll() override { is_settled(); }

  /// Throws on the communicator's faults.
  bool is_settled() {
    const std::scoped_lock lock(inside_);
    nccl::Comm comm = comm_;
    return comm == nullptr || nccl::settled(comm);
  }

  template <class Call>
  void launch(const Call& call) {
    const ContextScope scope(device());
    {
      const std::scoped_lock lock(inside_);
      nccl::Comm comm = comm_;
      alarm().check();  // which is raised before a communicator is released
      ++launches_;
      call(comm);
    }
    // Until then the kernel is not on the stream, and an event recorded after it would come early.
    await([&] { return is_settled(); }, "its peers to connect");
  }

  /// It makes no CUDA call, which could break another thread's capture of a graph.
  bool patrol() {
    try {
      const std::unique_lock lock(inside_, std::try_to_lock);
      if (nccl::Comm comm = comm_; lock && comm != nullptr) nccl::settled(comm);
      const fj::u32 ended = alarm().record()->ended;
      const bool is_running = alarm().record()->begun != ended;
      // More launches are no progress for a call that the device is stuck in.
      const std::pair progress(ended, is_running ? 0 : launches_.load());
      if (std::exchange(progress_, progress) != progress || (lock && !is_running)) {
        progress_time_ = Clock::now();
      }
      if (Clock::now() - progress_time_ > Seconds(timeout_seconds())) time_out("a call's messages");
      if (!alarm().is_raised()) return true;
    } catch (const std::exception& error) {
      alarm().raise(error.what(), false);
    }
    // A program that only replays graphs would otherwise never hear of it.
    if (comm_ != nullptr) warn_unless_silenced("a communicator has failed: " + alarm().cause());
    release(api_.abort);
    return false;
  }

  /// Also ends the kernels that wait for a peer, so that the streams behind them drain.
  void abort(const std::string& /*reason*/) noexcept override { release(api_.abort); }

  void close() {
    const Seconds limit = std::min(kLongestClose, Seconds(timeout_seconds()));
    const auto end = Clock::now() + limit;
    const auto finalize = [&api = api_, comm = comm_.load()] {
      nccl::check(api.finalize(comm), "closing");
    };
    if (!call_within(limit, engine(), finalize)) return;
    await([&] { return is_settled() || Clock::now() > end; }, "closing");
    if (is_settled()) release(api_.destroy);
  }

  void release(nccl::Result (*how)(nccl::Comm)) noexcept {
    try {
      nccl::Comm comm = comm_.exchange(nullptr);
      if (comm == nullptr) return;
      if (inside_.try_lock_until(std::chrono::system_clock::now() + kLongestLaunch))
        inside_.unlock();
      if (call_within(kLongestClose, engine(), [how, comm] { how(comm); })) return;
      log(LogLevel::warning,
          "NCCL has not released a communicator after {} s; a CUDA graph may hold it",
          kLongestClose.count());
    } catch (const std::exception& error) {
      log(LogLevel::warning, "releasing a NCCL communicator: {}", error.what());
    }
  }

  void await_stream(std::string_view what) {
    done_.record(stream());
    await([&] { return done_.reached(); }, what);
  }

  /// Scratch memory on the device: slot -1 is for sending, and the others are for receiving.
  [[nodiscard]] void* slot(int index) const {
    return static_cast<std::byte*>(scratch_.get()) + (index + 1) * kMaxGatherBytes;
  }

  void upload(const void* host, std::size_t bytes) const {
    if (const Streams* streams = device().streams()) {
      streams->upload(slot(-1), host, bytes, stream());
    } else {
      std::memcpy(slot(-1), host, bytes);
    }
  }

  void download(void* host, std::size_t bytes) const {
    if (const Streams* streams = device().streams()) {
      streams->download(host, slot(0), bytes, stream());
    } else {
      std::memcpy(host, slot(0), bytes);
    }
  }

  const nccl::Api& api_;
  int wanted_multiprocessors_;
  int multiprocessors_;
  std::shared_ptr<void> scratch_;
  Marker done_;
  std::set<int> targets_;  ///< that it is connected to
  std::set<int> sources_;
  std::atomic<nccl::Comm> comm_ = nullptr;
  std::timed_mutex inside_;  ///< held by the one thread that may use the communicator
  std::atomic<fj::u32> launches_ = 0;
  std::pair<fj::u32, fj::u32> progress_;  ///< as the watchdog last saw it
  Clock::time_point progress_time_ = Clock::now();
  std::optional<Watchdog> watchdog_;
};

/// Keeps a transport for the rest of the process.
void abandon(std::shared_ptr<Transport> transport) {
  static std::mutex mutex;
  static auto& kept = *new std::vector<std::shared_ptr<Transport>>;
  const std::scoped_lock lock(mutex);
  kept.push_back(std::move(transport));
}

}  // namespace

std::shared_ptr<Transport> make_nccl_transport(const Engine& engine, const UniqueId& id, int rank,
                                               int ranks, const CommunicatorOptions& options) {
  const auto transport = std::make_shared<NcclTransport>(engine, rank, ranks, options);
  transport->open(id);
  return transport;
}

std::shared_ptr<Transport> make_nccl_transport(const Engine& engine, void* borrowed,
                                               const CommunicatorOptions& options) {
  if (borrowed == nullptr) fail("the NCCL communicator is null");
  int rank = 0;
  int ranks = 0;
  nccl::check(nccl::api().user_rank(borrowed, &rank), "asking for the caller's rank");
  nccl::check(nccl::api().count(borrowed, &ranks), "asking for the number of ranks");
  const auto transport = std::make_shared<NcclTransport>(engine, rank, ranks, options);
  UniqueId id{};
  try {
    id = transport->share_id(borrowed);
  } catch (const std::exception&) {
    // Only the caller can abort a gather that hangs, and freeing its memory would wait for it.
    abandon(transport);
    throw;
  }
  transport->open(id);
  return transport;
}

}  // namespace flashjit::distributed::detail
