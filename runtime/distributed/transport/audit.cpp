#include "runtime/distributed/transport/audit.hpp"

#include "runtime/distributed/transport/agreement.hpp"
#include "support/log.hpp"

namespace flashjit::distributed::detail {

void Audit::begin(Transport& transport, Stream stream) const {
  const auto rows = transport.device().row_operations();
  fj::Note* const notes = transport.notes();
  for (std::size_t i = 0; i == 0 || i < tensors.size(); ++i) {
    fj::AuditCall call = tensors.empty() ? fj::AuditCall{} : tensors[i];
    call.record = transport.alarm().record();
    call.begins = i == 0;
    call.note = note;
    call.notes = notes;
    rows->audit(call, stream);
  }
  if (!transport.only_enqueues()) return;
  transport.enqueue_gather(notes, notes + 1, sizeof(fj::Note), stream);
  fj::AuditCall call{};
  call.record = transport.alarm().record();
  call.note = note;
  call.notes = notes;
  call.ranks = transport.ranks();
  rows->audit(call, stream);
}

void Audit::end(Transport& transport, Stream stream) const {
  fj::AuditCall call = results;
  call.record = transport.alarm().record();
  call.ends = true;
  transport.device().row_operations()->audit(call, stream);
}

void refuse_call(Transport& transport, const std::string& reason, Stream stream) {
  try {
    if (!transport.only_enqueues()) {
      agree(transport, [&]() -> Intent { throw InvalidArgument(reason); });
    }
    transport.guard([&] {
      const Audit audit{.note = {static_cast<fj::u64>(fj::CallKind::refused), 0, 0}};
      audit.begin(transport, stream);
      audit.end(transport, stream);
    });
  } catch (const Error& error) {
    // The caller has the better error, and a failed transport refuses the next call.
    log(LogLevel::info, "refusing a distributed call: {}", error.what());
  }
}

}  // namespace flashjit::distributed::detail
