#include "cache/key.hpp"

#include <charconv>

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

std::optional<CacheKey> CacheKey::from_hex(std::string_view text) {
  if (text.size() != 32) return std::nullopt;
  CacheKey key;
  std::from_chars(text.data(), text.data() + 16, key.high, 16);
  std::from_chars(text.data() + 16, text.data() + 32, key.low, 16);
  return key.hex() == text ? std::optional(key) : std::nullopt;
}

std::string CacheKey::hex() const { return fmt::format("{:016x}{:016x}", high, low); }

}  // namespace flashjit::detail
