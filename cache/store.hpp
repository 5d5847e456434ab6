#pragma once

#include <cstdint>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "cache/entry.hpp"

namespace flashjit::detail {

/// A folder of entries. It takes no locks: an entry appears whole, by a rename, and two processes
/// that miss the same key both compile it. So one that is killed or paused holds up no other.
class Store {
 public:
  struct File {
    std::string path;
    CacheKey key;
    std::int64_t bytes;
    double idle_seconds;
  };

  /// `directory` as in EngineOptions::cache_dir.
  explicit Store(const std::string& directory);

  /// Absolute; empty if the user has no home and has named no folder.
  [[nodiscard]] const std::string& directory() const { return directory_; }
  [[nodiscard]] std::string path_of(const CacheKey& key) const;

  /// Nothing if the entry is absent, damaged or cannot be read.
  [[nodiscard]] std::optional<CacheEntry> read(const CacheKey& key) const;
  /// Throws PlatformError.
  void write(const CacheKey& key, const CacheEntry& entry) const;
  /// Writes a file and removes it. Throws PlatformError if entries could not be stored.
  void check_writable() const;
  /// Removes what writers that were killed left behind.
  void remove_abandoned_files() const;

  /// Puts off the entry's eviction, where the folder can be written.
  void mark_used(const CacheKey& key) const;
  /// The plain files that are named as entries are, the latest used first.
  [[nodiscard]] std::vector<File> entries() const;
  /// Those that must go for the rest to fit. Warmed entries neither count nor go.
  [[nodiscard]] std::vector<File> beyond(std::int64_t max_bytes) const;
  [[nodiscard]] std::set<CacheKey> warmed() const;
  void add_warmed(const std::set<CacheKey>& keys) const;

  [[nodiscard]] std::string entries_folder() const;
  [[nodiscard]] std::string warmed_list_path() const;

 private:
  [[nodiscard]] std::vector<File> files_like(const std::string& pattern) const;

  std::string directory_;
};

}  // namespace flashjit::detail
