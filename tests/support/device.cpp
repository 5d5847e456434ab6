#include "tests/support/device.hpp"

#include <cstdio>
#include <cstdlib>
#include <string_view>

#include <fmt/core.h>

#include "flashjit/error.hpp"
#include "runtime/backend/device.hpp"
#include "runtime/backend/streams.hpp"

namespace flashjit::test {
namespace {

Engine open_engine() {
  try {
    return Engine({.device = on_gpu() ? DeviceKind::cuda : DeviceKind::cpu});
  } catch (const PlatformError& error) {
    if (!on_gpu()) throw;
    fmt::print(stderr, "skipped: {}\n", error.what());
    std::_Exit(77);
  }
}

}  // namespace

bool on_gpu() {
  const char* setting = std::getenv("FLASHJIT_TEST_DEVICE");
  const std::string_view name = setting == nullptr ? "cpu" : setting;
  if (name != "cpu" && name != "cuda") {
    fmt::print(stderr, "FLASHJIT_TEST_DEVICE is '{}'; expected cpu or cuda\n", name);
    std::_Exit(2);
  }
  return name == "cuda";
}

const Engine& engine() {
  static const Engine shared = open_engine();
  return shared;
}

std::string gpu_architecture() { return detail::device_of(engine())->streams()->gpu().arch(); }

int multiprocessors() {
  return detail::device_of(engine())->streams()->gpu().num_multiprocessors();
}

}  // namespace flashjit::test
