#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <string>
#include <string_view>

#include "cache/entry.hpp"
#include "cache/key.hpp"
#include "flashjit/engine.hpp"
#include "flashjit/error.hpp"

namespace flashjit::detail {

/// A miss under FLASHJIT_NO_COMPILE.
struct CompileForbidden : PlatformError {
  using PlatformError::PlatformError;
};

/// False under FLASHJIT_NO_COMPILE.
bool may_compile();

/// Compiled kernels, in memory and on disk. Safe for many threads and processes.
class Cache {
 public:
  enum class Origin : std::uint8_t { memory, disk, compiler };
  struct Found {
    std::shared_ptr<const CacheEntry> entry;
    Origin origin;
  };

  using Test = std::function<bool(const CacheEntry&)>;

  /// `directory` as in EngineOptions::cache_dir. The disk is not touched yet.
  explicit Cache(const std::string& directory);
  ~Cache();
  Cache(const Cache&) = delete;
  Cache& operator=(const Cache&) = delete;

  /// Calls `compile` on a miss, unless FLASHJIT_NO_COMPILE forbids it; threads that want the same
  /// key wait for one call. `name` is for messages. A stored entry that `usable` rejects is a miss.
  /// One that `improvable` accepts is compiled anew, but still serves if that is forbidden or
  /// fails.
  Found get(const CacheKey& key, std::string_view name, const std::function<CacheEntry()>& compile,
            const Test& usable = {}, const Test& improvable = {});

  [[nodiscard]] CacheStatistics statistics() const;
  /// Empty if the user has no home and has named no folder.
  [[nodiscard]] const std::string& directory() const;
  [[nodiscard]] std::string path_of(const CacheKey& key) const;

 private:
  struct State;
  std::unique_ptr<State> state_;
};

}  // namespace flashjit::detail
