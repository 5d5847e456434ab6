#include <cstring>

#include "flashjit/distributed.hpp"
#include "runtime/distributed/transport/agreement.hpp"
#include "runtime/distributed/transport/audit.hpp"
#include "support/fail.hpp"

namespace flashjit::distributed {

namespace {

using detail::fail;

class CallbackTransport final : public detail::Transport {
 public:
  CallbackTransport(const Engine& engine, Exchange exchange, int rank, int ranks,
                    const CommunicatorOptions& options)
      : Transport(engine, rank, ranks, options), exchange_(std::move(exchange)) {}

  void exchange(detail::Messages sends, detail::Messages receives, Stream /*stream*/) override {
    exchange_(sends, receives, timeout_seconds());
  }

 private:
  Exchange exchange_;
};

void require_gpu(const Engine& engine) {
  if (engine.device() != DeviceKind::cuda) {
    fail(
        "NCCL needs an engine on a GPU; on the CPU, keep the ranks in one process or pass the "
        "messages with a function of your own");
  }
}

}  // namespace

Communicator::Communicator(std::shared_ptr<detail::Transport> transport)
    : transport_(std::move(transport)) {}

Communicator Communicator::nccl(const Engine& engine, const UniqueId& id, int rank, int ranks,
                                const CommunicatorOptions& options) {
  require_gpu(engine);
  return Communicator(detail::make_nccl_transport(engine, id, rank, ranks, options));
}

Communicator Communicator::nccl(const Engine& engine, void* communicator,
                                const CommunicatorOptions& options) {
  require_gpu(engine);
  return Communicator(detail::make_nccl_transport(engine, communicator, options));
}

std::vector<Communicator> Communicator::in_process(const Engine& engine, int ranks,
                                                   const CommunicatorOptions& options) {
  std::vector<Communicator> communicators;
  for (auto& transport : detail::make_in_process_transports(engine, ranks, options)) {
    communicators.push_back(Communicator(std::move(transport)));
  }
  return communicators;
}

Communicator Communicator::over(const Engine& engine, Exchange exchange, int rank, int ranks,
                                const CommunicatorOptions& options) {
  if (engine.device() != DeviceKind::cpu) {
    fail("a function of your own can pass messages for the CPU only; on GPUs, use NCCL");
  }
  if (!exchange) fail("the function that passes messages is empty");
  return Communicator(
      std::make_shared<CallbackTransport>(engine, std::move(exchange), rank, ranks, options));
}

int Communicator::rank() const { return transport_->rank(); }

int Communicator::ranks() const { return transport_->ranks(); }

void Communicator::set_timeout(double seconds) const {
  const auto lock = transport_->acquire();
  transport_->set_timeout(seconds);
}

void Communicator::refuse(const std::string& reason, Stream stream) const {
  const auto lock = transport_->acquire();
  detail::refuse_call(*transport_, reason, stream);
}

std::vector<std::int64_t> Communicator::all_gather(std::span<const std::int64_t> values) const {
  const auto lock = transport_->acquire();
  detail::agree(*transport_, [&] {
    detail::Intent intent("all_gather");
    intent.add("the number of values", std::ssize(values));
    return intent;
  });

  std::vector<std::int64_t> all(values.size() * ranks());
  if (values.empty()) return all;
  transport_->guard([&] {
    const std::string mine(reinterpret_cast<const char*>(values.data()), values.size_bytes());
    std::int64_t* next = all.data();
    for (const std::string& text : detail::gather_texts(*transport_, mine)) {
      std::memcpy(next, text.data(), values.size_bytes());
      next += values.size();
    }
  });
  return all;
}

}  // namespace flashjit::distributed
