#pragma once

#include <cstddef>
#include <memory>

#include "runtime/cuda/gpu.hpp"

namespace flashjit::detail {

/// A `CUevent`.
using Event = void*;

/// Ordering and copying across the streams of one GPU. Each call makes the context current itself,
/// and none waits for the device.
class Streams {
 public:
  virtual ~Streams() = default;

  /// `Gpu::Scope scope(streams.gpu())` holds the context current for another library's calls.
  [[nodiscard]] virtual const Gpu& gpu() const = 0;

  /// `get()` is the Stream. It does not wait for the default stream.
  [[nodiscard]] virtual std::shared_ptr<void> create_stream(bool high_priority) const = 0;
  /// `get()` is the Event. An untimed one is cheaper.
  [[nodiscard]] virtual std::shared_ptr<void> create_event(bool timed) const = 0;

  virtual void record(Event event, Stream stream) const = 0;
  /// Later work on `stream` waits for the event's latest record.
  virtual void wait(Stream stream, Event event) const = 0;
  [[nodiscard]] virtual bool reached(Event event) const = 0;
  [[nodiscard]] virtual bool idle(Stream stream) const = 0;
  /// Both are timed and have been reached.
  [[nodiscard]] virtual double seconds_between(Event start, Event end) const = 0;

  /// Between device addresses.
  virtual void copy(void* target, const void* source, std::size_t bytes, Stream stream) const = 0;
  /// With pageable host memory. These two may wait for `stream`, and for no other. Each is done
  /// with `host` when it returns.
  virtual void upload(void* target, const void* host, std::size_t bytes, Stream stream) const = 0;
  virtual void download(void* host, const void* source, std::size_t bytes, Stream stream) const = 0;
};

}  // namespace flashjit::detail
