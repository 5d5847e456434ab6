#pragma once

#include <string_view>

#include "runtime/device.hpp"

namespace flashjit::detail {

/// Refuses cu_seqlens, in host memory, that decrease or leave the token axis.
void check_boundaries(std::string_view name, const fj::Side& side, int num_sequences);

/// Downloads a decoding call's index arrays, and refuses the first value that the call would cut,
/// drop or read as zeros. No work that writes them may be under way.
void check_cache(Device& device, const Analysis& analysis, const DecodeCall& call);

}  // namespace flashjit::detail
