// The driver's side of the runtime, on a GPU or in the harness. ctest runs these suites by name.
#include <array>
#include <cstdlib>
#include <future>
#include <string>
#include <vector>

#include <doctest/doctest.h>

#include "flashjit/flashjit.hpp"
#include "runtime/backend/device.hpp"
#include "runtime/backend/streams.hpp"
#include "runtime/cuda/driver_gpu.hpp"
#include "runtime/cuda/nvrtc.hpp"

namespace flashjit::test {
namespace {

using detail::Gpu;
using doctest::Contains;

Engine gpu_engine() {
  constexpr int kSkipped = 77;
  if (!detail::cuda::has_gpu()) std::exit(kSkipped);
  return Engine();
}

KernelSource adding(int number) {
  KernelSource unit;
  unit.name = "add";
  unit.headers = {
#include "embedded_templates.inc"
  };
  unit.source =
      "#include \"ptx/base.cuh\"\nFJ_KERNEL(1) add(int* x) { *x += " + std::to_string(number) +
      "; }\n";
  return unit;
}

bool has_current_context() {
  detail::cuda::Handle context = nullptr;
  detail::cuda::driver().context_current(&context);
  return context != nullptr;
}

TEST_CASE("a GPU from before Ampere is named") {
  for (const int major : {8, 9, 10, 12})
    CHECK(detail::cuda::Card{.name = "X1", .major = major}.obstacle().empty());
  for (const int major : {6, 7}) {
    CHECK_THROWS_WITH(throw Error(detail::cuda::Card{.name = "X1", .major = major}.obstacle()),
                      Contains("X1 has compute capability"));
  }
}

TEST_SUITE("without_gpu" * doctest::skip()) {
  TEST_CASE("only an automatic engine takes the CPU, and what is missing says how to mend it") {
    CHECK(Engine().device() == DeviceKind::cpu);
    CHECK_THROWS_WITH_AS(Engine({.device = DeviceKind::cuda}), Contains("or run on the CPU"),
                         PlatformError);
    CHECK_THROWS_WITH_AS(detail::nvrtc::library(), Contains("FLASHJIT_NVRTC names no usable NVRTC"),
                         PlatformError);
  }
}

TEST_SUITE("gpu" * doctest::skip()) {
  TEST_CASE("threads that never touched CUDA load each kernel once and run it on their streams") {
    constexpr int kThreads = 8;
    const Engine engine = gpu_engine();
    REQUIRE(engine.device() == DeviceKind::cuda);
    detail::DriverGpu gpu(0, "");
    const auto run = [&] {
      const Buffer sum = engine.allocate(sizeof(int));
      const auto stream = detail::device_of(engine)->streams()->create_stream(false);
      const auto modules = gpu.load(std::array{adding(3), adding(40)});
      {
        const Gpu::Scope scope(gpu);
        void* address = sum.data();
        std::array<void*, 1> parameters{&address};
        gpu.fill(address, 0, sum.bytes(), stream.get());
        for (const auto& loaded : modules) {
          gpu.launch(loaded->kernel("add", 1, 200 << 10), 1, parameters.data(), stream.get());
        }
      }
      engine.synchronize(stream.get());
      int value = 0;
      sum.download(&value, sizeof value);
      return has_current_context() ? -1 : value;
    };
    std::array<std::future<int>, kThreads> results;
    for (std::future<int>& result : results) result = std::async(std::launch::async, run);
    for (std::future<int>& result : results) CHECK(result.get() == 43);
    const CacheStatistics counts = gpu.cache_statistics();
    CHECK(counts.compiled + counts.from_disk == 2);
    CHECK(counts.from_memory == 2 * (kThreads - 1));
    CHECK_THROWS_WITH_AS((void)gpu.load(std::array{adding(3)})[0]->kernel("absent", 1, 0),
                         Contains("'absent'"), PlatformError);
  }

  TEST_CASE("a copy on one stream waits for an event on another") {
    const Engine engine = gpu_engine();
    const detail::Streams& streams = *detail::device_of(engine)->streams();
    const std::vector<char> sent(1 << 20, 'x');
    const std::array buffers{engine.allocate(sent.size()), engine.allocate(sent.size()),
                             engine.allocate(sent.size())};
    const std::array lanes{streams.create_stream(false), streams.create_stream(true)};
    const auto copied = streams.create_event(false);
    buffers[0].upload(sent.data(), sent.size());
    const auto relay = [&] {
      streams.copy(buffers[1].data(), buffers[0].data(), sent.size(), lanes[0].get());
      streams.record(copied.get(), lanes[0].get());
      streams.wait(lanes[1].get(), copied.get());
      streams.copy(buffers[2].data(), buffers[1].data(), sent.size(), lanes[1].get());
    };
    CHECK(engine.time(relay, lanes[1].get()) > 0);
    CHECK(streams.reached(copied.get()));
    CHECK(streams.idle(lanes[1].get()));
    std::vector<char> received(sent.size());
    buffers[2].download(received.data(), received.size());
    CHECK((received == sent));
  }

  TEST_CASE("what the GPU cannot give is refused with its size or number") {
    const Engine engine = gpu_engine();
    CHECK_THROWS_WITH_AS((void)engine.allocate(std::size_t{1} << 50),
                         Contains("allocating 1125899906842624 bytes"), PlatformError);
    CHECK_THROWS_WITH_AS(Engine({.device_index = 1000}), Contains("device_index is 1000"),
                         InvalidArgument);
    CHECK_THROWS_WITH_AS((void)engine.plan(Variant(), {}, {.sm_margin = 1000}),
                         Contains("1000 leaves none"), InvalidArgument);
  }
}

}  // namespace
}  // namespace flashjit::test
