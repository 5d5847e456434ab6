#pragma once

#include <optional>
#include <string>
#include <string_view>

#include "cache/key.hpp"

namespace flashjit::detail {

/// What a compiler made.
struct CacheEntry {
  std::string binary;      ///< a cubin or an object file
  std::string compiler{};  ///< its name and version
  std::string log{};

  bool operator==(const CacheEntry&) const = default;
};

/// The bytes of an entry's file; docs/cache.md describes them.
std::string encode_entry(const CacheKey& key, const CacheEntry& entry);

/// Nothing, unless `bytes` are a whole and unchanged entry of this format for this key.
std::optional<CacheEntry> decode_entry(const CacheKey& key, std::string_view bytes);

}  // namespace flashjit::detail
