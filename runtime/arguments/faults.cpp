#include "runtime/arguments/faults.hpp"

#include <atomic>
#include <bit>
#include <climits>

#include "support/fail.hpp"

namespace flashjit::detail {
namespace {

using fj::FaultKind;

std::string describe_boundary(std::string_view name, const fj::Fault& fault) {
  if (fault.value > fault.limit) {
    return fmt::format("{}[{}] is {}; it must be at most {}, the number of tokens", name,
                       fault.subject, fault.value, fault.limit);
  }
  return fmt::format(
      "{}[{}] is {}; it must be at least {}, since the offsets start from 0 or above and never "
      "decrease",
      name, fault.subject, fault.value, fault.detail);
}

std::string describe_lse(std::string_view name, const fj::Fault& fault) {
  return fmt::format(
      "{0} is {1} at head {2}, row {3}, where fp32 has no room for the logarithm of the sum; give "
      "lse_residual to the call that writes it, and pass that on as {0}_residual",
      name, std::bit_cast<float>(fault.value), fault.subject, fault.detail);
}

}  // namespace

std::string describe(const fj::Fault& fault) {
  const auto [kind, subject, value, limit, detail] = fault;
  switch (kind) {
    case FaultKind::query_boundary: return describe_boundary("cu_seqlens_q", fault);
    case FaultKind::key_boundary: return describe_boundary("cu_seqlens_k", fault);
    case FaultKind::new_boundary: return describe_boundary("cu_seqlens_new", fault);
    case FaultKind::length:
      return fmt::format("request {}: cache.lengths is {}; expected from 0 to the capacity, {}",
                         subject, value, limit);
    case FaultKind::append:
      return fmt::format(
          "request {}: {} new rows do not fit after cache.lengths, {}; the capacity is {}", subject,
          detail, value, limit);
    case FaultKind::left_padding:
      return fmt::format(
          "request {}: cache.left_padding is {}; expected from 0 to {}, where its rows end",
          subject, value, limit);
    case FaultKind::slot:
      return fmt::format("request {}: cache.slots is {}; the cache has {} slots", subject, value,
                         limit);
    case FaultKind::position:
      return fmt::format(
          "request {}: it reaches the rotary position {}; the tables have {} positions", subject,
          value, limit);
    case FaultKind::page:
      return fmt::format("request {0}: cache.page_table[{0}][{1}] is {2}; the cache has {3} pages",
                         subject, detail, value, limit);
    case FaultKind::shared_slot:
    case FaultKind::shared_page:
      return fmt::format(
          "requests {} and {} both append to row {} of {} {}; expected a row of its own for each",
          subject, value, detail, kind == FaultKind::shared_slot ? "slot" : "page", limit);
    case FaultKind::mapped_slot:
      return fmt::format("slot_mapping[{}] is {}{}; the cache has {} slots, pages times their rows",
                         subject, value, value == INT_MAX ? " or more" : "", limit);
    case FaultKind::repeated_slot:
      return fmt::format(
          "slot_mapping gives tokens {} and {} the slot {}; expected a slot of its own for each, a "
          "negative one for a token to be skipped, or allow_repeats",
          subject, value, limit);
    case FaultKind::block_count:
      return fmt::format(
          "sequence {}: the count of blocks for block {} of the queries is {}; expected from 0 to "
          "{}, the length of a list",
          detail, subject, value, limit);
    case FaultKind::block:
      return fmt::format(
          "sequence {}: the indices for block {} of the queries hold {}; the keys have {} blocks",
          detail, subject, value, limit);
    case FaultKind::residual: return describe_lse("lse", fault);
    case FaultKind::previous_residual: return describe_lse("previous.lse", fault);
    case FaultKind::part_residual:
      return fmt::format(
          "part {} of a merge has the log-sum-exp {} at head {}, row {}, where fp32 has no room "
          "for "
          "the logarithm of the sum; give its lse_residual too, or in Python pass the lse that "
          "flashjit returned or copy its `residual` attribute",
          limit, std::bit_cast<float>(value), subject, detail);
    case FaultKind::none:
    case FaultKind::count: break;
  }
  fail<InternalError>("there is no fault of the kind {}", static_cast<int>(kind));
}

void refuse(const fj::Fault& fault) {
  if (fault.kind != FaultKind::none) throw InvalidArgument(describe(fault));
}

void report_faults(fj::FaultRecord& record) {
  fj::Fault first;
  for (int kind = std::ssize(record.cells) - 1; kind > 0; --kind) {
    fj::FaultRecord::Cell& cell = record.cells[kind];
    const std::atomic_ref mark(cell.ordinal);
    if (mark.load(std::memory_order_relaxed) == 0) continue;
    if (const int ordinal = mark.exchange(0); ordinal != 0) {
      first = {static_cast<FaultKind>(kind), ordinal - 1, cell.value, cell.limit, cell.detail};
    }
  }
  if (first.kind == FaultKind::none) return;
  fail("an earlier call on this GPU gave wrong results: {}", describe(first));
}

}  // namespace flashjit::detail
