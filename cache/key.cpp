#include "cache/key.hpp"

#define XXH_INLINE_ALL
#include <fmt/core.h>
#include <xxhash.h>

namespace flashjit::detail {

CacheKey CacheKey::of(std::span<const std::string_view> parts) {
  XXH3_state_t state{};
  XXH3_128bits_reset(&state);
  for (const std::string_view part : parts) {
    const std::uint64_t length = part.size();
    XXH3_128bits_update(&state, &length, sizeof length);
    XXH3_128bits_update(&state, part.data(), part.size());
  }
  const XXH128_hash_t hash = XXH3_128bits_digest(&state);
  return {hash.high64, hash.low64};
}

std::string CacheKey::hex() const { return fmt::format("{:016x}{:016x}", high, low); }

}  // namespace flashjit::detail
