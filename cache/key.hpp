#pragma once

#include <compare>
#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <string_view>

namespace flashjit::detail {

/// A 128-bit hash of everything that decides a compiled kernel.
struct CacheKey {
  std::uint64_t high = 0;
  std::uint64_t low = 0;

  /// Lengths count too, so moving text from one part to the next gives another key.
  static CacheKey of(std::span<const std::string_view> parts);

  static std::optional<CacheKey> from_hex(std::string_view text);

  [[nodiscard]] std::string hex() const;
  auto operator<=>(const CacheKey&) const = default;
};

}  // namespace flashjit::detail
