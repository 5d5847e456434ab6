#pragma once

#include <vector>

#include "runtime/distributed/transport/transport.hpp"

namespace flashjit::distributed::detail {

/// What is checked of one call, in stream order, by templates/common/audit.cuh.
struct Audit {
  fj::Note note{};
  std::vector<fj::AuditCall> tensors{};  ///< with only the members that compare contents
  fj::AuditCall results{};               ///< with only `results` and `extents`

  [[nodiscard]] bool is_needed(const Transport& transport) const {
    return transport.only_enqueues() || !tensors.empty();
  }
  /// Comes before the call's messages.
  void begin(Transport& transport, Stream stream) const;
  /// Comes after its messages and kernels.
  void end(Transport& transport, Stream stream) const;
};

/// Takes the place of a call that this rank cannot make, so that the other ranks fail too and do
/// not take its next call for this one. If all ranks refuse, the transport stays usable.
void refuse_call(Transport& transport, const std::string& reason, Stream stream);

}  // namespace flashjit::distributed::detail
