#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "flashjit/export.h"
#include "flashjit/tensor.hpp"

/// Filling and tending a cache. None of it needs a GPU. A `cache_dir` is as in EngineOptions.
namespace flashjit {

struct WarmReport {
  std::string directory;
  int kernels = 0;  ///< distinct ones; at the end, the sum of the next two
  int compiled = 0;
  int cached = 0;
  int tuned = 0;                      ///< entries of the tuning database that were compiled for
  std::vector<std::string> models{};  ///< what was read from each model's configuration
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
  /// Replace the passes of a manifest as a whole. An entry that names its own keeps those among
  /// them.
  std::vector<std::string> passes{};
  std::optional<DType> dtype{};      ///< only for a model: replaces its own
  std::optional<DType> key_dtype{};  ///< only for a model: that of an engine's cache
};

/// The JSON of a manifest, or of a model's config.json.
struct ManifestText {
  std::string name;  ///< for messages
  std::string text;
};

/// Compiles every kernel that the variants of `manifests` can ask for at any shape.
FLASHJIT_API WarmReport warm(const std::vector<ManifestText>& manifests,
                             const WarmOptions& options = {});
/// For one, which WarmOptions::manifest_name names.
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
