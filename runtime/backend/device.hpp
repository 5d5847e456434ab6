#pragma once

#include <array>
#include <cstddef>
#include <functional>
#include <memory>
#include <string>

#include "flashjit/engine.hpp"
#include "generator/analysis/analysis.hpp"
#include "runtime/backend/call.hpp"
#include "support/internals.hpp"

namespace fj {
struct AuditCall;
struct MoveCalls;
}  // namespace fj

namespace flashjit::detail {

/// A variant compiled and loaded for one device. Its calls neither allocate nor synchronise.
class Executable {
 public:
  virtual ~Executable() = default;

  /// These read only the call's extents and which tensors are given, and grow with every extent.
  [[nodiscard]] virtual std::size_t workspace_bytes(const ForwardCall& call) const = 0;
  [[nodiscard]] virtual std::size_t workspace_bytes(const BackwardCall& call) const = 0;
  [[nodiscard]] virtual std::size_t workspace_bytes(const DecodeCall& call) const = 0;

  virtual void run(const ForwardCall& call, void* workspace, Stream stream) const = 0;
  virtual void run(const BackwardCall& call, void* workspace, Stream stream) const = 0;
  virtual void run(const DecodeCall& call, void* workspace, Stream stream) const = 0;

  /// Whether it can leave an fp32 dq raw, which is faster; see fj::Move.
  [[nodiscard]] virtual bool sums_raw_dq() const { return false; }

  /// These read only the call's problem and bindings. A back end need not prepare anything.
  [[nodiscard]] virtual std::size_t mask_bytes(const ForwardCall& /*call*/) const { return 0; }
  virtual void prepare_mask(const ForwardCall& /*call*/, Workspace /*memory*/,
                            Stream /*stream*/) const {}
};

/// The row-wise operations round attention. They serve every variant.
class RowOperations {
 public:
  virtual ~RowOperations() = default;

  virtual void merge(const MergeCall& call, Stream stream) const = 0;
  virtual void append(const SlotAppendCall& call, Stream stream) const = 0;
  virtual void move(const MoveCall& call, Stream stream) const = 0;
  /// In one launch. Only a GPU takes parts and raw sums.
  virtual void move_all(fj::MoveCalls calls, Stream stream) const = 0;
  virtual void row_delta(const DeltaCall& call, Stream stream) const = 0;
  virtual void audit(const fj::AuditCall& call, Stream stream) const = 0;
};

/// Something that can fail after its calls have returned.
class FaultSource {
 public:
  virtual ~FaultSource() = default;
  /// Throws each fault once, and does not wait.
  virtual void report_fault() = 0;
};

class Streams;

/// A back end on one device. Thread-safe.
class Device {
 public:
  virtual ~Device() = default;

  [[nodiscard]] virtual DeviceKind kind() const = 0;
  [[nodiscard]] virtual std::string name() const = 0;
  [[nodiscard]] virtual CacheStatistics cache_statistics() const = 0;
  /// The multiple of bytes that the vectors of q, k, v, out and their gradients must start at.
  [[nodiscard]] virtual std::size_t row_alignment() const = 0;

  /// `shape` has its defaults filled in.
  virtual std::shared_ptr<const Executable> compile(const Analysis& analysis, const Shape& shape,
                                                    const PlanOptions& options) = 0;
  /// Compiles and loads them on first use.
  virtual std::shared_ptr<const RowOperations> row_operations() = 0;

  /// Aligned to 256 bytes.
  virtual std::shared_ptr<void> allocate(std::size_t bytes) = 0;
  /// A little host memory that kernels reach at the same address.
  virtual std::shared_ptr<void> allocate_mapped(std::size_t bytes) { return allocate(bytes); }
  virtual void upload(void* target, const void* host, std::size_t bytes) = 0;
  virtual void download(void* host, const void* source, std::size_t bytes) = 0;
  virtual void synchronize(Stream stream) = 0;
  virtual double time(const std::function<void()>& work, Stream stream) = 0;

  /// See runtime/backend/streams.hpp. Null if the device does its work before each call returns.
  [[nodiscard]] virtual const Streams* streams() const { return nullptr; }
  /// An aligned address on the device for empty tensors. What it holds never matters.
  [[nodiscard]] virtual void* placeholder() const {
    alignas(256) static std::array<std::byte, kPlaceholderBytes> memory{};
    return memory.data();
  }
  /// Where its kernels and tuning choices are kept; empty if nowhere.
  [[nodiscard]] virtual std::string cache_directory() const { return {}; }
  /// Refuses memory that is known to be another device's.
  virtual void check_residence(std::string_view /*name*/, const void* /*data*/) const {}
  /// Throws InvalidArgument for a fault that an earlier call's kernels have raised, and forgets it.
  /// It does not wait. A device without `streams` refuses such a call itself.
  virtual void report_faults() const {}
  /// `report_faults` asks it too, for as long as it lives.
  virtual void watch(const std::weak_ptr<FaultSource>& /*source*/) {}

 protected:
  static constexpr std::size_t kPlaceholderBytes = 4096;
};

inline const std::shared_ptr<Device>& device_of(const Engine& engine) {
  return Internals::device(engine);
}

std::shared_ptr<Device> open_cuda_device(const EngineOptions& options);
std::shared_ptr<Device> open_cpu_device(const EngineOptions& options);

}  // namespace flashjit::detail
