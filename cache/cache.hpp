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

/// Compiled kernels, in memory and on disk. Safe for many threads and processes.
class Cache {
 public:
  enum class Origin : std::uint8_t { memory, disk, compiler };
  struct Found {
    std::shared_ptr<const CacheEntry> entry;
    Origin origin;
  };

  /// `directory` as in EngineOptions::cache_dir. The disk is not touched yet.
  explicit Cache(const std::string& directory);
  ~Cache();
  Cache(const Cache&) = delete;
  Cache& operator=(const Cache&) = delete;

  /// Calls `compile` on a miss, unless FLASHJIT_NO_COMPILE forbids it; threads that want the same
  /// key wait for one call. `name` is for messages. A stored entry that `usable` rejects is a miss.
  Found get(const CacheKey& key, std::string_view name, const std::function<CacheEntry()>& compile,
            const std::function<bool(const CacheEntry&)>& usable = {});

  [[nodiscard]] CacheStatistics statistics() const;
  /// Empty if the user has no home and has named no folder.
  [[nodiscard]] const std::string& directory() const;
  [[nodiscard]] std::string path_of(const CacheKey& key) const;
  /// Writes a file and removes it. Throws PlatformError if entries could not be stored.
  void check_writable() const;

 private:
  struct State;
  std::unique_ptr<State> state_;
};

}  // namespace flashjit::detail
