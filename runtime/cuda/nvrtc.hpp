#pragma once

#include <compare>
#include <cstddef>
#include <optional>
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
  X(num_architectures, nvrtcGetNumSupportedArchs, Result, (int* count))              \
  X(architectures, nvrtcGetSupportedArchs, Result, (int* capabilities))              \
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

struct Release {
  int major = 0;
  int minor = 0;

  /// Of the compiler that made `entry`, if that was NVRTC.
  static std::optional<Release> of(const CacheEntry& entry);
  [[nodiscard]] std::string name() const;
  auto operator<=>(const Release&) const = default;
};

/// Those before it serialise the wgmma of some Hopper kernels.
constexpr Release kRecommended{12, 8};

struct Library {
  // NOLINTNEXTLINE(bugprone-macro-parentheses)
#define FLASHJIT_DECLARE(name, symbol, result, parameters) result(*name) parameters = nullptr;
  FLASHJIT_NVRTC_FUNCTIONS(FLASHJIT_DECLARE)
#undef FLASHJIT_DECLARE
  std::string path;
  Release release;
  std::vector<int> capabilities;  ///< that it compiles for
};

/// A driver loads the cubins of every compiler up to its own major version.
bool driver_can_load(int compiler_major);

/// The newest one that the driver, if there is one, can run the output of. Throws PlatformError,
/// saying how to mend it.
const Library& library();

/// The end of a message, from "upgrade NVRTC" on.
std::string how_to_upgrade();

/// Refuses one that the library does not know, saying how to mend that.
void check_architecture(std::string_view arch);

/// Compiles to a cubin, whatever any cache holds.
CacheEntry compile(const KernelSource& unit, std::string_view arch);

CacheKey key_of(const KernelSource& unit, std::string_view arch);

/// What the assembler's report says of a kernel.
struct Report {
  explicit Report(const std::string& log);

  int registers;
  int spill_bytes;
  std::string slowdown;  ///< its first note of a loss of speed, such as serialised wgmma, if any
};

/// Whether this machine's driver, if it has one, can run `entry`.
bool loadable(const CacheEntry& entry);

/// From `cache`, else compiled into it. One with a slowdown gives way to a newer compiler's.
Cache::Found find_or_compile_quietly(Cache& cache, const KernelSource& unit, std::string_view arch);

/// The same, and warns of a slowdown that remains.
Cache::Found find_or_compile(Cache& cache, const KernelSource& unit, std::string_view arch);

}  // namespace flashjit::detail::nvrtc
