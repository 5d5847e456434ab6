#include "tests/soak/meters.hpp"

#include <dlfcn.h>
#include <malloc.h>

#include <atomic>

#include <doctest/doctest.h>

#include "runtime/backend/device.hpp"
#include "runtime/backend/streams.hpp"
#include "runtime/cuda/driver.hpp"
#include "support/environment.hpp"
#include "support/file.hpp"
#include "tests/support/device.hpp"

namespace flashjit::test {
namespace {

using detail::cuda::Driver;
using detail::cuda::Result;

std::atomic<std::int64_t> live_objects = 0;

/// Puts a counter between the library and one of the driver's functions.
template <auto kMember, int kChange>
void count_calls() {
  auto& function = const_cast<Driver&>(detail::cuda::driver()).*kMember;
  [[maybe_unused]] static const auto real = function;
  function = [](auto... arguments) -> Result {
    const Result result = real(arguments...);
    if (result == detail::cuda::kSuccess) live_objects += kChange;
    return result;
  };
}

template <auto kCreate, auto kDestroy>
void count_objects() {
  count_calls<kCreate, 1>();
  count_calls<kDestroy, -1>();
}

std::int64_t gpu_objects() {
  [[maybe_unused]] static const bool counting = [] {
    count_objects<&Driver::allocate, &Driver::release>();
    count_objects<&Driver::module_load, &Driver::module_unload>();
    count_objects<&Driver::stream_create, &Driver::stream_destroy>();
    count_objects<&Driver::event_create, &Driver::event_destroy>();
    return true;
  }();
  return live_objects;
}

std::int64_t gpu_bytes() {
  const auto ask = reinterpret_cast<Result (*)(std::size_t*, std::size_t*)>(
      dlsym(dlopen("libcuda.so.1", RTLD_NOW), "cuMemGetInfo_v2"));
  REQUIRE((ask != nullptr));
  const detail::Gpu::Scope scope(detail::device_of(engine())->streams()->gpu());
  std::size_t unused = 0;
  std::size_t total = 0;
  REQUIRE(ask(&unused, &total) == detail::cuda::kSuccess);
  return static_cast<std::int64_t>(total - unused);
}

}  // namespace

Holdings holdings() {
  engine().synchronize();
  Holdings now;
  if (on_gpu()) now.gpu_objects = gpu_objects();
  if (on_gpu() && detail::environment_flag("FLASHJIT_TEST_ALONE")) now.gpu_bytes = gpu_bytes();
  now.files = std::ssize(detail::matching_paths("/proc/self/fd", "/*"));
  now.threads = std::ssize(detail::matching_paths("/proc/self/task", "/*"));
  const struct mallinfo2 heap = mallinfo2();
  now.heap_bytes = static_cast<std::int64_t>(heap.uordblks + heap.hblkhd);
  return now;
}

}  // namespace flashjit::test
