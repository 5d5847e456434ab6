#pragma once

#include "runtime/backend/device.hpp"

/// The host's checks of index arrays, by the rules of templates/common/index_rules.cuh.
namespace flashjit::detail {

/// Refuses cu_seqlens, in host memory, that decrease or leave the token axis, and listed blocks
/// that do not exist.
void check_sequences(const fj::Problem& problem);

/// Refuses the first index of a decoding call, all in host memory, that a kernel would raise.
void check_requests(const Analysis& analysis, const DecodeCall& call);

/// Likewise for an append by slot mapping.
void check_slots(const SlotAppendCall& call);

/// As check_requests for a call on any device, whose index arrays it downloads. No work that writes
/// the arrays may be under way. It also refuses an append onto a row that a request had before.
void check_cache(Device& device, const Analysis& analysis, const DecodeCall& call);

}  // namespace flashjit::detail
