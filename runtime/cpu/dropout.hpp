#pragma once

#include <array>
#include <cstdint>

#include "runtime/cpu/kernels.hpp"

/// The host's half of the generator in templates/common/dropout.cuh.
namespace flashjit::detail::cpu {

/// x = (x ^ x >> shift) * factor
struct MixRound {
  int shift;
  std::uint32_t factor;
};
inline constexpr std::array<MixRound, 3> kMixRounds{{{16, 0x7feb352d}, {15, 0x846ca68b}, {16, 1}}};

/// `dropout` has a seed.
inline DropoutKeys dropout_keys(const fj::Dropout& dropout, const Sequence& sequence) {
  const auto mix = [](std::uint32_t x) {
    for (const MixRound& round : kMixRounds) x = (x ^ x >> round.shift) * round.factor;
    return x;
  };
  DropoutKeys keys{0x243f6a88, 0x85a308d3, dropout.threshold, dropout.keep_scale};
  for (const fj::u64 word :
       {dropout.seed[0], dropout.seed[0] >> 32, dropout.seed[1], dropout.seed[1] >> 32,
        static_cast<fj::u64>(sequence.batch), static_cast<fj::u64>(sequence.head)}) {
    keys.q_key = mix(keys.q_key ^ static_cast<std::uint32_t>(word));
    keys.kv_key = mix(keys.kv_key + keys.q_key);
  }
  return keys;
}

}  // namespace flashjit::detail::cpu
