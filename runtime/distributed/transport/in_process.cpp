// Ranks as threads on one device. A sender offers its messages and blocks; the receiver copies
// them on its own stream and makes the sender's stream wait for that.
#include <condition_variable>
#include <cstring>
#include <deque>
#include <map>

#include "runtime/distributed/schedule/token_map.hpp"
#include "runtime/distributed/transport/transport.hpp"
#include "support/fail.hpp"

namespace flashjit::distributed::detail {
namespace {

struct Offer {
  Message message;
  const Marker* ready;  ///< null in host memory
  Stream stream;
};

struct Meeting {
  explicit Meeting(int ranks) : gone(ranks) {}

  std::mutex mutex;
  std::condition_variable changed;
  std::map<std::pair<int, int>, std::deque<Offer>> offers;  ///< by sender and receiver
  std::vector<bool> gone;
  std::string failure;
  std::mutex turn;  ///< never held while `mutex` is taken
};

class InProcessTransport final : public Transport {
 public:
  InProcessTransport(const Engine& engine, int rank, int ranks, const CommunicatorOptions& options,
                     std::shared_ptr<Meeting> meeting)
      : Transport(engine, rank, ranks, options),
        meeting_(std::move(meeting)),
        ready_(device()),
        copied_(device()) {}

  ~InProcessTransport() override {
    const std::scoped_lock lock(meeting_->mutex);
    meeting_->gone[rank()] = true;
    meeting_->changed.notify_all();
  }
  InProcessTransport(const InProcessTransport&) = delete;
  InProcessTransport& operator=(const InProcessTransport&) = delete;

  void exchange(Messages sends, Messages receives, Stream stream) override {
    const bool on_host = device().streams() == nullptr;
    ready_.record(stream);
    meet(sends, receives, on_host ? nullptr : &ready_, stream);
  }

  std::unique_lock<std::mutex> take_turn() override { return std::unique_lock(meeting_->turn); }

 private:
  using Lock = std::unique_lock<std::mutex>;

  void exchange_on_host(Messages sends, Messages receives) override {
    meet(sends, receives, nullptr, {});
  }

  void abort(const std::string& reason) noexcept override {
    const std::scoped_lock lock(meeting_->mutex);
    give_up(reason);
  }

  /// Nobody takes an offer after this, so the memory behind it may go.
  void give_up(const std::string& reason) {
    if (meeting_->failure.empty()) meeting_->failure = reason;
    meeting_->changed.notify_all();
  }

  void meet(Messages sends, Messages receives, const Marker* ready, Stream stream) {
    Lock lock(meeting_->mutex);
    try {
      for (const Message& send : sends) {
        meeting_->offers[{rank(), send.peer}].push_back({send, ready, stream});
      }
      meeting_->changed.notify_all();
      for (const Message& receive : receives) {
        std::deque<Offer>& offers = meeting_->offers[{receive.peer, rank()}];
        wait_for(lock, receive.peer, [&] { return !offers.empty(); });
        if (!meeting_->failure.empty()) report_failure();
        accept(offers.front(), receive, ready != nullptr, stream);
        offers.pop_front();
      }
      meeting_->changed.notify_all();
      for (const Message& send : sends) {
        wait_for(lock, send.peer, [&] { return meeting_->offers[{rank(), send.peer}].empty(); });
      }
    } catch (const std::exception& error) {
      give_up(error.what());
      throw;
    }
  }

  template <class Condition>
  void wait_for(Lock& lock, int peer, const Condition& condition) {
    meeting_->changed.wait_until(lock, deadline(), [&] {
      return condition() || !meeting_->failure.empty() || meeting_->gone[peer];
    });
    if (condition()) return;
    if (!meeting_->failure.empty()) report_failure();
    if (meeting_->gone[peer]) fail<PlatformError>("rank {} has left the group", peer);
    time_out(fmt::format("rank {}", peer));
  }

  [[noreturn]] void report_failure() const {
    fail<PlatformError>("another rank gave up: {}", meeting_->failure);
  }

  void accept(const Offer& offer, const Message& receive, bool on_device, Stream stream) {
    if (offer.message.bytes != receive.bytes || (offer.ready != nullptr) != on_device) {
      fail<InternalError>("rank {} expects {} bytes, but rank {} sends {}", rank(), receive.bytes,
                          receive.peer, offer.message.bytes);
    }
    const Lock turn = take_turn();
    if (offer.ready == nullptr) {
      std::memcpy(receive.data, offer.message.data, receive.bytes);
      return;
    }
    offer.ready->hold(stream);
    device().streams()->copy(receive.data, offer.message.data, receive.bytes, stream);
    copied_.record(stream);
    copied_.hold(offer.stream);
  }

  std::shared_ptr<Meeting> meeting_;
  Marker ready_;
  Marker copied_;
};

}  // namespace

std::vector<std::shared_ptr<Transport>> make_in_process_transports(
    const Engine& engine, int ranks, const CommunicatorOptions& options) {
  check_rank(0, ranks);
  const auto meeting = std::make_shared<Meeting>(ranks);
  std::vector<std::shared_ptr<Transport>> transports;
  transports.reserve(ranks);
  for (int rank = 0; rank < ranks; ++rank) {
    transports.push_back(
        std::make_shared<InProcessTransport>(engine, rank, ranks, options, meeting));
  }
  return transports;
}

}  // namespace flashjit::distributed::detail
