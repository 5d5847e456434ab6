#pragma once

#include <optional>
#include <string>

#include "cache/entry.hpp"

namespace flashjit::detail {

/// A folder of entries. It takes no locks: an entry appears whole, by a rename, and two processes
/// that miss the same key both compile it. So one that is killed or paused holds up no other.
class Store {
 public:
  /// `directory` as in EngineOptions::cache_dir.
  explicit Store(const std::string& directory);

  /// Absolute; empty if the user has no home and has named no folder.
  [[nodiscard]] const std::string& directory() const { return directory_; }
  [[nodiscard]] std::string path_of(const CacheKey& key) const;

  /// Nothing if the entry is absent, damaged or cannot be read.
  [[nodiscard]] std::optional<CacheEntry> read(const CacheKey& key) const;
  /// Throws PlatformError.
  void write(const CacheKey& key, const CacheEntry& entry) const;
  void check_writable() const;
  /// Removes what writers that were killed left behind.
  void remove_abandoned_files() const;

 private:
  [[nodiscard]] std::string entries_folder() const;

  std::string directory_;
};

}  // namespace flashjit::detail
