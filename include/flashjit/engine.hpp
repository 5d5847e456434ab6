#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <string>

#include "flashjit/plan.hpp"

namespace flashjit {

namespace detail {
class Device;
}

enum class DeviceKind : std::uint8_t {
  automatic,  ///< the GPU if there is one, else the CPU
  cuda,
  cpu,
};

struct EngineOptions {
  DeviceKind device = DeviceKind::automatic;
  int device_index = 0;
  /// Empty: FLASHJIT_CACHE_DIR, else `flashjit` in the user's cache folder.
  std::string cache_dir{};
  int cpu_threads = 0;  ///< 0: one for each core that the process may use
};

/// Where an engine's kernels have come from so far.
struct CacheStatistics {
  std::int64_t compiled = 0;
  std::int64_t from_disk = 0;
  std::int64_t from_memory = 0;
};

/// Memory on an engine's device, for programs that have no allocator of their own.
class FLASHJIT_API Buffer {
 public:
  Buffer() = default;

  [[nodiscard]] void* data() const { return memory_.get(); }
  [[nodiscard]] std::size_t bytes() const { return bytes_; }
  operator Workspace() const { return {data(), bytes_}; }  // NOLINT(google-explicit-constructor)

  /// Both wait for the default stream and return when the copy is complete.
  void upload(const void* host, std::size_t bytes, std::size_t offset = 0) const;
  void download(void* host, std::size_t bytes, std::size_t offset = 0) const;

 private:
  friend class Engine;
  Buffer(std::shared_ptr<detail::Device> device, std::size_t bytes);

  std::shared_ptr<detail::Device> device_;
  std::shared_ptr<void> memory_;
  std::size_t bytes_ = 0;
};

/// A device and a kernel cache. Thread-safe; plans and buffers may outlive it.
class FLASHJIT_API Engine {
 public:
  explicit Engine(const EngineOptions& options = {});

  /// Does all that is slow: analyses, compiles on a cache miss, and loads.
  [[nodiscard]] Plan plan(const Variant& variant, const Shape& shape,
                          const PlanOptions& options = {}) const;

  /// These need no plan, and launch one kernel each. An engine's first such call loads both, even
  /// if its tensors are empty; later ones are like a Plan's.
  void append(const AppendArguments& arguments, Stream stream = {}) const;
  void merge(const MergeArguments& arguments, Stream stream = {}) const;

  [[nodiscard]] DeviceKind device() const;
  [[nodiscard]] std::string device_name() const;
  [[nodiscard]] CacheStatistics cache_statistics() const;

  [[nodiscard]] Buffer allocate(std::size_t bytes) const;
  /// Waits for `stream`, and then does as `check_faults`.
  void synchronize(Stream stream = {}) const;
  /// Throws InvalidArgument if the GPU has found a wrong value, such as a page outside its cache,
  /// in an earlier call on this engine, and forgets it. It does not wait. Plans' calls do this
  /// first.
  void check_faults() const;
  /// The seconds that the device spends on what `work` puts on `stream`.
  [[nodiscard]] double time(const std::function<void()>& work, Stream stream = {}) const;

 private:
  friend struct detail::Internals;
  std::shared_ptr<detail::Device> device_;
};

}  // namespace flashjit
