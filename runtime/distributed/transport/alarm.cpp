#include "runtime/distributed/transport/alarm.hpp"

#include <array>
#include <utility>

#include "support/fail.hpp"

namespace flashjit::distributed::detail {
namespace {

using fj::Finding;

std::string describe(fj::u32 word, int rank) {
  const auto subject = static_cast<int>(word >> 8);
  switch (static_cast<Finding>(word & 15)) {
    case Finding::contents:
      return fmt::format(
          "{} had other contents than the schedule was planned for; each batch needs its own plan "
          "or sharding",
          subject == 0 ? "cu_seqlens" : "an input of the mask");
    case Finding::kind:
      return describe_calls(rank, static_cast<fj::CallKind>(word >> 4 & 3), subject,
                            static_cast<fj::CallKind>(word >> 6 & 3));
    case Finding::plan:
      return fmt::format("the ranks disagree: rank {} called another plan than rank {}", subject,
                         rank);
    default:
      return fmt::format(
          "the ranks disagree: rank {} gave another scale, scalar, offset, number of sequences or "
          "shape of an input than rank {}",
          subject, rank);
  }
}

}  // namespace

std::string describe_calls(int rank, fj::CallKind own, int peer, fj::CallKind theirs) {
  constexpr std::array kDeeds{"planned or gathered", "was given a bad argument", "called forward",
                              "called backward"};
  return fmt::format("the ranks disagree: rank {} {} where rank {} {}", peer,
                     kDeeds.at(static_cast<int>(theirs)), rank, kDeeds.at(static_cast<int>(own)));
}

Alarm::Alarm(Device& device, int rank)
    : memory_(device.allocate_mapped(sizeof(fj::AuditRecord))), rank_(rank) {
  new (memory_.get()) fj::AuditRecord{};
}

bool Alarm::raise(const std::string& cause, bool is_reported) {
  const std::scoped_lock lock(mutex_);
  if (is_raised()) return false;
  cause_ = cause.empty() ? "unknown" : cause;
  is_reported_ = is_reported;
  record()->finding = fj::AuditRecord::word(Finding::given_up);
  return true;
}

std::string Alarm::cause() {
  const std::scoped_lock lock(mutex_);
  return cause_.empty() ? describe(record()->finding, rank_) : cause_;
}

void Alarm::report_fault() {
  if (!is_raised()) return;
  const std::string text =
      cause() + ". The communicator has failed, and its unfinished calls give NaN";
  const std::scoped_lock lock(mutex_);
  if (std::exchange(is_reported_, true)) return;
  if (cause_.empty()) throw InvalidArgument(text);
  throw PlatformError(text);
}

void Alarm::check() {
  if (!is_raised()) return;
  report_fault();
  fail<PlatformError>("this communicator has failed, so make a new one. The cause: {}", cause());
}

}  // namespace flashjit::distributed::detail
