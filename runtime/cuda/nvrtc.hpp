#pragma once

#include <cstddef>
#include <string>
#include <string_view>
#include <vector>

#include "cache/cache.hpp"
#include "flashjit/inspect.hpp"

/// NVIDIA's run-time compiler, opened when the first kernel is missing from the cache.
namespace flashjit::detail::nvrtc {

using Result = int;
using Program = void*;

constexpr Result kSuccess = 0;
constexpr Result kErrorInvalidOption = 5;
constexpr Result kErrorCompilation = 6;

// X(our name, exported symbol, result, parameters). tests/runtime compares them with nvrtc.h.
#define FLASHJIT_NVRTC_FUNCTIONS(X)                                                  \
  X(version, nvrtcVersion, Result, (int* major, int* minor))                         \
  X(error_string, nvrtcGetErrorString, const char*, (Result error))                  \
  X(create, nvrtcCreateProgram, Result,                                              \
    (Program * program, const char* source, const char* name, int num_headers,       \
     const char* const* headers, const char* const* header_names))                   \
  X(destroy, nvrtcDestroyProgram, Result, (Program * program))                       \
  X(compile, nvrtcCompileProgram, Result,                                            \
    (Program program, int num_options, const char* const* options))                  \
  X(log_size, nvrtcGetProgramLogSize, Result, (Program program, std::size_t* bytes)) \
  X(log, nvrtcGetProgramLog, Result, (Program program, char* text))                  \
  X(cubin_size, nvrtcGetCUBINSize, Result, (Program program, std::size_t* bytes))    \
  X(cubin, nvrtcGetCUBIN, Result, (Program program, char* image))

struct Library {
  // NOLINTNEXTLINE(bugprone-macro-parentheses)
#define FLASHJIT_DECLARE(name, symbol, result, parameters) result(*name) parameters = nullptr;
  FLASHJIT_NVRTC_FUNCTIONS(FLASHJIT_DECLARE)
#undef FLASHJIT_DECLARE
  std::string path;
  int major = 0;
  int minor = 0;
};

/// The newest one that the driver, if there is one, can run the output of. Throws PlatformError,
/// saying how to mend it.
const Library& library();

/// Compiles to a cubin, whatever any cache holds.
CacheEntry compile(const KernelSource& unit, std::string_view arch);

CacheKey key_of(const KernelSource& unit, std::string_view arch);

/// From `cache`, else compiled into it.
Cache::Found find_or_compile(Cache& cache, const KernelSource& unit, std::string_view arch);

}  // namespace flashjit::detail::nvrtc
