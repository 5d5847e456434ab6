#pragma once

#include <memory>
#include <mutex>
#include <string>

#include "runtime/backend/device.hpp"
#include "runtime/distributed/detail.hpp"
#include "templates/common/audit.cuh"

namespace flashjit::distributed::detail {

/// Whether a communicator has failed, and why. The host and the device's audit can both raise it,
/// the first cause stays, and calls that end after that give NaN. Thread-safe.
class Alarm final : public FaultSource {
 public:
  Alarm(Device& device, int rank);

  [[nodiscard]] volatile fj::AuditRecord* record() const {
    return static_cast<fj::AuditRecord*>(memory_.get());
  }
  [[nodiscard]] bool is_raised() const { return record()->finding != 0; }
  /// False if it had been raised before.
  bool raise(const std::string& cause, bool is_reported);
  [[nodiscard]] std::string cause();

  /// Throws the cause, unless it has been reported.
  void report_fault() override;
  /// That, or else an error that quotes the cause.
  void check();

 private:
  std::shared_ptr<void> memory_;
  int rank_;
  std::mutex mutex_;
  std::string cause_;  ///< empty if the device has found it
  bool is_reported_ = false;
};

/// Why two ranks cannot go on, if one of them only enqueues.
std::string describe_calls(int rank, fj::CallKind own, int peer, fj::CallKind theirs);

}  // namespace flashjit::distributed::detail
