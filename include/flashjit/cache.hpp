#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "flashjit/export.h"

/// Filling and tending a cache. None of it needs a GPU. A `cache_dir` is as in EngineOptions.
namespace flashjit {

struct WarmReport {
  std::string directory;
  int kernels = 0;  ///< distinct ones; at the end, the sum of the next two
  int compiled = 0;
  int cached = 0;
  int tuned = 0;  ///< entries of the tuning database that were compiled for
};

struct WarmOptions {
  std::string cache_dir{};
  std::string manifest_name = "the manifest";  ///< for messages
  std::vector<std::string> architectures{};    ///< replace the manifest's
  /// A tuning database whose entries for the manifest's variants are added to the cache's own;
  /// by default that of the user's usual cache.
  std::string tuning_file{};
  int threads = 0;  ///< 0: one for each core
  /// Called after each kernel, from one thread at a time.
  std::function<void(const WarmReport&)> progress{};
};

/// Compiles every kernel that the variants of `manifest`, a JSON text, can ask for at any shape.
FLASHJIT_API WarmReport warm(std::string_view manifest, const WarmOptions& options = {});

struct CachedKernel {
  /// Missing: a warmed variant needs it, but it is gone, or another release warmed the folder.
  enum class State : std::uint8_t { intact, damaged, missing };

  std::string key;
  State state = State::intact;
  std::string description{};  ///< entry points, architecture and compiler, as far as they are known
  std::int64_t bytes = 0;
  double idle_seconds = 0;
  bool warmed = false;
};

struct CacheContents {
  std::string directory;
  std::vector<CachedKernel> kernels{};  ///< the latest used first
  std::vector<std::string> tuned{};     ///< one line for each entry of the tuning database
  std::vector<std::string> problems{};  ///< with the folder as a whole, and how to mend them
};

/// Reads and checks every file, and changes none.
FLASHJIT_API CacheContents inspect_cache(const std::string& cache_dir = {});

struct PruneOptions {
  std::string max_size{};  ///< such as "500M"; by default FLASHJIT_CACHE_LIMIT
  std::optional<double> max_idle_seconds{};
};

struct Removed {
  std::int64_t kernels = 0;
  std::int64_t bytes = 0;
};

/// Removes damaged kernels, then the least recently used of those that were not warmed.
FLASHJIT_API Removed prune_cache(const std::string& cache_dir = {},
                                 const PruneOptions& options = {});
/// Removes every kernel. What can rebuild them stays: tuning choices and the warmed variants.
FLASHJIT_API Removed clear_cache(const std::string& cache_dir = {});

}  // namespace flashjit
