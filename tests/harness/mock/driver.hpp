// What the files of the mock libcuda share.
#pragma once

#include <functional>
#include <string>

#include "runtime/cuda/driver.hpp"

namespace cuda = flashjit::detail::cuda;
using cuda::Result;

// A definition that differs from what the library calls is then an error.
namespace flashjit::detail::cuda {
#define FLASHJIT_DECLARE(name, symbol, parameters) \
  extern "C" __attribute__((visibility("default"))) Result symbol parameters;
FLASHJIT_DRIVER_FUNCTIONS(FLASHJIT_DECLARE)
FLASHJIT_OPTIONAL_DRIVER_FUNCTIONS(FLASHJIT_DECLARE)
#undef FLASHJIT_DECLARE
}  // namespace flashjit::detail::cuda

namespace fj::harness {

constexpr Result kInvalidValue = 1;
constexpr Result kInvalidDevice = 101;
constexpr Result kInvalidImage = 200;
constexpr Result kInvalidContext = 201;
constexpr Result kNotFound = 500;
constexpr Result kLaunchFailed = 719;

/// Thrown within `guarded` to make the call fail.
struct Refusal {
  Result result;
  std::string reason;
};

inline void require(bool condition, const char* reason, Result result = kInvalidValue) {
  if (!condition) throw Refusal{result, reason};
}

/// Runs a call that needs a current context, one at a time. The reason of a refusal becomes this
/// thread's error string.
Result guarded(const std::function<void()>& call);

/// The value of an environment variable, which must be a positive number, or `fallback`.
int setting(const char* name, int fallback);
int num_multiprocessors();
/// 86 for sm_86.
int capability();

}  // namespace fj::harness
