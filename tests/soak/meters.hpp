#pragma once

#include <cstdint>
#include <optional>

namespace flashjit::test {

/// What the process holds.
struct Holdings {
  std::int64_t heap_bytes = 0;
  std::int64_t files = 0;
  std::int64_t threads = 0;
  /// The driver's buffers, modules, streams and events, since the first call of `holdings`.
  std::int64_t gpu_objects = 0;
  /// Of the whole GPU, so only with FLASHJIT_TEST_ALONE=1, which says that nothing else uses it.
  std::optional<std::int64_t> gpu_bytes;
};

Holdings holdings();

}  // namespace flashjit::test
