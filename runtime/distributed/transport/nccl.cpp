// The communicator is non-blocking, so that every wait is a poll with a deadline. The few calls
// that can block all the same run on a thread of their own, which is left behind if they do.
#include <bit>
#include <cstring>
#include <future>
#include <optional>
#include <thread>
#include <utility>

#include "runtime/distributed/transport/nccl_api.hpp"
#include "runtime/distributed/transport/transport.hpp"
#include "support/fail.hpp"
#include "support/log.hpp"

namespace flashjit::distributed::detail {
namespace {

using Seconds = std::chrono::duration<double>;

constexpr int kMostMultiprocessors = 32;
/// Closing waits for the peers too, but a program that is ending should not wait long.
constexpr Seconds kLongestClose{10};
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
        multiprocessors_(options.multiprocessors),
        scratch_(device().allocate((ranks + 1) * kMaxGatherBytes)),
        done_(device()) {
    // NCCL rounds its channels up to a power of two, and would then take more than were left free.
    if (multiprocessors_ < 1 || multiprocessors_ > kMostMultiprocessors ||
        !std::has_single_bit(static_cast<unsigned>(multiprocessors_))) {
      fail("multiprocessors is {}; it must be a power of two from 1 to {}", multiprocessors_,
           kMostMultiprocessors);
    }
  }
  NcclTransport(const NcclTransport&) = delete;
  NcclTransport& operator=(const NcclTransport&) = delete;

  /// A send is done on the GPU before its bytes have left the host, so aborting could lose them.
  ~NcclTransport() override {
    if (comm_ == nullptr) return;
    try {
      const ContextScope scope(device());
      nccl::check(api_.finalize(comm_), "closing");
      const auto end = std::chrono::steady_clock::now() + close_limit();
      await([&] { return nccl::settled(comm_) || std::chrono::steady_clock::now() > end; },
            "closing");
      if (nccl::settled(comm_)) release(api_.destroy);
    } catch (const std::exception& error) {
      log(LogLevel::info, "closing a NCCL communicator: {}", error.what());
    }
    release(api_.abort);
  }

  void open(const UniqueId& id) {
    guard([&] {
      const ContextScope scope(device());
      nccl::Config config;
      config.blocking = 0;
      config.max_blocks = multiprocessors_;
      config.cluster_size = 0;  // a cluster needs its free multiprocessors next to each other
      nccl::check(api_.init(&comm_, ranks(), {id}, rank(), &config), "joining the other ranks");
      await([&] { return nccl::settled(comm_); }, "all ranks to join");
    });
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
    const ContextScope scope(device());
    nccl::check(api_.group_start(), "starting a group");
    try {
      for (const auto& [peer, data, bytes] : sends) {
        nccl::check(api_.send(data, bytes, nccl::kUint8, peer, comm_, stream), "sending");
      }
      for (const auto& [peer, data, bytes] : receives) {
        nccl::check(api_.receive(data, bytes, nccl::kUint8, peer, comm_, stream), "receiving");
      }
    } catch (const std::exception&) {
      api_.group_end();  // or this thread's later NCCL calls would join the group
      throw;
    }
    nccl::check(api_.group_end(), "launching a group");
    await_launch();
  }

  void all_gather(const void* mine, void* all, std::size_t bytes) override {
    const ContextScope scope(device());
    upload(mine, bytes);
    nccl::check(api_.all_gather(slot(-1), slot(0), bytes, nccl::kUint8, comm_, stream()),
                "gathering");
    await_launch();
    await_stream("the other ranks to make the same call");
    download(all, bytes * ranks());
  }

  /// NCCL connects two ranks, and allocates for it, at their first message.
  void connect(std::span<const int> targets, std::span<const int> sources) override {
    std::vector<Message> sends;
    std::vector<Message> receives;
    for (const int peer : targets) sends.push_back({peer, slot(-1), kGreetingBytes});
    for (const int peer : sources) receives.push_back({peer, slot(peer), kGreetingBytes});
    if (sends.empty() && receives.empty()) return;
    exchange(sends, receives, stream());
    await_stream("its peers to connect");
  }

  [[nodiscard]] int multiprocessors() const override {
    return ranks() > 1 && device().streams() != nullptr ? multiprocessors_ : 0;
  }

 private:
  void poll() override {
    if (comm_ != nullptr) nccl::settled(comm_);
  }

  /// Also ends the kernels that wait for a peer, so that the streams behind them drain.
  void abort(const std::string& /*reason*/) noexcept override { release(api_.abort); }

  void release(nccl::Result (*how)(nccl::Comm)) noexcept {
    nccl::Comm comm = std::exchange(comm_, nullptr);
    if (comm == nullptr) return;
    try {
      if (call_within(kLongestClose, engine(), [how, comm] { how(comm); })) return;
      log(LogLevel::warning, "NCCL has not released a communicator after {} s",
          kLongestClose.count());
    } catch (const std::exception& error) {
      log(LogLevel::warning, "releasing a NCCL communicator: {}", error.what());
    }
  }

  [[nodiscard]] Seconds close_limit() const {
    return std::min(kLongestClose, Seconds(timeout_seconds()));
  }

  /// Until then the kernel is not on the stream, and an event recorded after it would come early.
  void await_launch() {
    await([&] { return nccl::settled(comm_); }, "its peers to connect");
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
  int multiprocessors_;
  std::shared_ptr<void> scratch_;
  Marker done_;
  nccl::Comm comm_ = nullptr;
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
