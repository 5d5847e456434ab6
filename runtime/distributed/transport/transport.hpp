#pragma once

#include <atomic>
#include <chrono>
#include <functional>
#include <memory>
#include <mutex>
#include <span>
#include <string>
#include <string_view>

#include "flashjit/distributed.hpp"
#include "runtime/distributed/transport/alarm.hpp"
#include "runtime/distributed/transport/marker.hpp"

namespace flashjit::distributed::detail {

using Messages = std::span<const Message>;

/// How one rank's bytes reach the others. No wait in it outlasts the timeout.
class Transport {
 public:
  static constexpr std::size_t kMaxGatherBytes = 4096;

  Transport(const Engine& engine, int rank, int ranks, const CommunicatorOptions& options);
  Transport(const Transport&) = delete;
  Transport& operator=(const Transport&) = delete;
  virtual ~Transport() = default;

  [[nodiscard]] const Engine& engine() const { return engine_; }
  [[nodiscard]] Device& device() const { return *device_of(engine_); }
  [[nodiscard]] int rank() const { return rank_; }
  [[nodiscard]] int ranks() const { return ranks_; }
  /// The stream for messages that overlap with kernels.
  [[nodiscard]] Stream stream() const { return stream_.get(); }
  [[nodiscard]] Alarm& alarm() const { return *alarm_; }
  /// On the device: room for a note to send, and then for one from each rank.
  [[nodiscard]] fj::Note* notes() const { return static_cast<fj::Note*>(notes_.get()); }

  void set_timeout(double seconds);
  /// Held for a whole collective operation. Refuses a transport that has failed.
  [[nodiscard]] std::unique_lock<std::mutex> acquire();
  /// Runs `communication`. If it throws, the ranks are out of step for good, so the transport is
  /// aborted and refuses all later work.
  void guard(const std::function<void()>& communication);
  /// Polls until `done`, and throws PlatformError on a fault or at the timeout.
  void await(const std::function<bool()>& done, std::string_view what);

  /// Puts one group of messages in device memory on `stream`. None is empty or to the rank itself.
  virtual void exchange(Messages sends, Messages receives, Stream stream) = 0;
  /// In host memory: `all` gets every rank's `bytes`, at most kMaxGatherBytes, in order.
  virtual void all_gather(const void* mine, void* all, std::size_t bytes);
  /// Whether an exchange does not wait for the peers. The ranks then compare their calls on the
  /// device, with `enqueue_gather`, and not on the host.
  [[nodiscard]] virtual bool only_enqueues() const { return false; }
  /// `all_gather` in device memory.
  virtual void enqueue_gather(const void* mine, void* all, std::size_t bytes, Stream stream);
  /// Sets up the connections that later exchanges need.
  virtual void connect(std::span<const int> /*targets*/, std::span<const int> /*sources*/) {}
  /// How many multiprocessors an exchange occupies.
  [[nodiscard]] virtual int multiprocessors() const { return 0; }
  /// Keeps other ranks on the same device from launching, so that markers time this rank alone.
  [[nodiscard]] virtual std::unique_lock<std::mutex> take_turn() { return {}; }

 protected:
  /// An exchange in host memory, complete on return, for the default all_gather.
  virtual void exchange_on_host(Messages sends, Messages receives) {
    exchange(sends, receives, {});
  }
  /// Throws if something has gone wrong in the background.
  virtual void poll() {}
  virtual void abort(const std::string& /*reason*/) noexcept {}

  [[nodiscard]] double timeout_seconds() const { return timeout_seconds_; }
  [[nodiscard]] std::chrono::steady_clock::time_point deadline() const;
  [[noreturn]] void time_out(std::string_view what) const;

 private:
  Engine engine_;
  int rank_;
  int ranks_;
  std::atomic<double> timeout_seconds_ = 0;
  std::shared_ptr<void> stream_;
  std::mutex mutex_;
  std::shared_ptr<Alarm> alarm_;
  std::shared_ptr<void> notes_;
};

std::vector<std::shared_ptr<Transport>> make_in_process_transports(
    const Engine& engine, int ranks, const CommunicatorOptions& options);

/// Both take any device, although the real library needs a GPU.
std::shared_ptr<Transport> make_nccl_transport(const Engine& engine, const UniqueId& id, int rank,
                                               int ranks, const CommunicatorOptions& options);
std::shared_ptr<Transport> make_nccl_transport(const Engine& engine, void* borrowed,
                                               const CommunicatorOptions& options);

}  // namespace flashjit::distributed::detail
