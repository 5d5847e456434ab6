#pragma once

#include <chrono>
#include <memory>

#include "runtime/backend/device.hpp"
#include "runtime/backend/streams.hpp"
#include "runtime/distributed/detail.hpp"

namespace flashjit::distributed::detail {

/// A point in a stream's work. On a device without streams, where work is done when its call
/// returns, it is a reading of the host's clock.
class Marker {
 public:
  explicit Marker(const Device& device, bool timed = false)
      : streams_(device.streams()),
        event_(streams_ != nullptr ? streams_->create_event(timed) : nullptr) {}

  void record(Stream stream) {
    if (streams_ != nullptr) {
      streams_->record(event_.get(), stream);
    } else {
      time_ = std::chrono::steady_clock::now();
    }
  }
  /// Later work on `stream` waits until the marker is reached.
  void hold(Stream stream) const {
    if (streams_ != nullptr) streams_->wait(stream, event_.get());
  }
  [[nodiscard]] bool reached() const {
    return streams_ == nullptr || streams_->reached(event_.get());
  }
  /// Both are timed.
  [[nodiscard]] double seconds_since(const Marker& earlier) const {
    if (streams_ != nullptr) return streams_->seconds_between(earlier.event_.get(), event_.get());
    return std::chrono::duration<double>(time_ - earlier.time_).count();
  }

 private:
  const Streams* streams_;
  std::shared_ptr<void> event_;
  std::chrono::steady_clock::time_point time_;
};

}  // namespace flashjit::distributed::detail
