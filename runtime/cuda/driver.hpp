#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <string>

/// The part of the CUDA driver's ABI that flashjit uses, so that building needs no toolkit.
/// tests/runtime compares every line with cuda.h where that is installed.
namespace flashjit::detail::cuda {

using Result = int;
using DeviceHandle = int;
using Address = unsigned long long;
using Handle = void*;  ///< a context, module, function, stream or event

constexpr Result kSuccess = 0;
constexpr Result kErrorOutOfMemory = 2;
constexpr Result kErrorStubLibrary = 34;
constexpr Result kErrorNoDevice = 100;
constexpr Result kErrorNotReady = 600;

constexpr int kAttributeMultiprocessors = 16;
constexpr int kAttributeL2Bytes = 38;
constexpr int kAttributeCapabilityMajor = 75;
constexpr int kAttributeCapabilityMinor = 76;
constexpr int kFunctionMaxDynamicSharedBytes = 8;
constexpr unsigned kStreamNonBlocking = 1;
constexpr unsigned kEventDisableTiming = 2;
constexpr int kCaptureModeRelaxed = 2;
constexpr int kPointerMemoryType = 2;
constexpr int kPointerIsManaged = 8;
constexpr int kPointerDevice = 9;
constexpr unsigned kMemoryDevice = 2;
constexpr unsigned kHostAllocateMapped = 2;

constexpr int kTensorMapUint8 = 0;
constexpr int kTensorMapUint16 = 1;
constexpr int kTensorMapFloat32 = 7;
constexpr int kTensorMapInterleaveNone = 0;
constexpr int kTensorMapSwizzle128 = 3;
constexpr int kTensorMapL2Promotion128 = 2;
constexpr int kTensorMapFillZero = 0;
constexpr int kLaunchStartsEarly = 6;

struct LaunchAttribute {
  int id;
  alignas(8) std::array<int, 16> value;
};

struct LaunchConfig {
  unsigned grid_x, grid_y, grid_z, block_x, block_y, block_z, shared_bytes;
  Handle stream;
  LaunchAttribute* attributes;
  unsigned num_attributes;
};

// X(our name, exported symbol, parameters). All return a Result. Symbols without `_ptsz` take the
// null stream to be the legacy one, as PyTorch does.
#define FLASHJIT_DRIVER_FUNCTIONS(X)                                                              \
  X(init, cuInit, (unsigned flags))                                                               \
  X(get_version, cuDriverGetVersion, (int* version))                                              \
  X(get_error_name, cuGetErrorName, (Result error, const char** text))                            \
  X(get_error_string, cuGetErrorString, (Result error, const char** text))                        \
  X(device_count, cuDeviceGetCount, (int* count))                                                 \
  X(device_get, cuDeviceGet, (DeviceHandle * device, int ordinal))                                \
  X(device_name, cuDeviceGetName, (char* name, int length, DeviceHandle device))                  \
  X(device_attribute, cuDeviceGetAttribute, (int* value, int attribute, DeviceHandle device))     \
  X(context_retain, cuDevicePrimaryCtxRetain, (Handle * context, DeviceHandle device))            \
  X(context_release, cuDevicePrimaryCtxRelease_v2, (DeviceHandle device))                         \
  X(context_current, cuCtxGetCurrent, (Handle * context))                                         \
  X(context_push, cuCtxPushCurrent_v2, (Handle context))                                          \
  X(context_pop, cuCtxPopCurrent_v2, (Handle * context))                                          \
  X(priority_range, cuCtxGetStreamPriorityRange, (int* least, int* greatest))                     \
  X(exchange_capture_mode, cuThreadExchangeStreamCaptureMode, (int* mode))                        \
  X(module_load, cuModuleLoadData, (Handle * loaded, const void* image))                          \
  X(module_unload, cuModuleUnload, (Handle loaded))                                               \
  X(module_function, cuModuleGetFunction, (Handle * function, Handle loaded, const char* name))   \
  X(function_set_attribute, cuFuncSetAttribute, (Handle function, int attribute, int value))      \
  X(launch, cuLaunchKernel,                                                                       \
    (Handle function, unsigned grid_x, unsigned grid_y, unsigned grid_z, unsigned block_x,        \
     unsigned block_y, unsigned block_z, unsigned shared_bytes, Handle stream, void** parameters, \
     void** extra))                                                                               \
  X(launch_with, cuLaunchKernelEx,                                                                \
    (const void* launch_config, Handle function, void** parameters, void** extra))                \
  X(allocate, cuMemAlloc_v2, (Address * memory, std::size_t bytes))                               \
  X(release, cuMemFree_v2, (Address memory))                                                      \
  X(allocate_on_host, cuMemHostAlloc, (void** memory, std::size_t bytes, unsigned flags))         \
  X(release_on_host, cuMemFreeHost, (void* memory))                                               \
  X(pointer_attributes, cuPointerGetAttributes,                                                   \
    (unsigned count, int* kinds, void** answers, Address memory))                                 \
  X(upload, cuMemcpyHtoD_v2, (Address target, const void* host, std::size_t bytes))               \
  X(download, cuMemcpyDtoH_v2, (void* host, Address source, std::size_t bytes))                   \
  X(upload_async, cuMemcpyHtoDAsync_v2,                                                           \
    (Address target, const void* host, std::size_t bytes, Handle stream))                         \
  X(download_async, cuMemcpyDtoHAsync_v2,                                                         \
    (void* host, Address source, std::size_t bytes, Handle stream))                               \
  X(copy, cuMemcpyDtoDAsync_v2,                                                                   \
    (Address target, Address source, std::size_t bytes, Handle stream))                           \
  X(fill, cuMemsetD8Async,                                                                        \
    (Address target, unsigned char value, std::size_t bytes, Handle stream))                      \
  X(stream_create, cuStreamCreateWithPriority, (Handle * stream, unsigned flags, int priority))   \
  X(stream_destroy, cuStreamDestroy_v2, (Handle stream))                                          \
  X(stream_query, cuStreamQuery, (Handle stream))                                                 \
  X(stream_synchronize, cuStreamSynchronize, (Handle stream))                                     \
  X(stream_wait, cuStreamWaitEvent, (Handle stream, Handle event, unsigned flags))                \
  X(event_create, cuEventCreate, (Handle * event, unsigned flags))                                \
  X(event_destroy, cuEventDestroy_v2, (Handle event))                                             \
  X(event_record, cuEventRecord, (Handle event, Handle stream))                                   \
  X(event_query, cuEventQuery, (Handle event))                                                    \
  X(event_synchronize, cuEventSynchronize, (Handle event))                                        \
  X(event_elapsed, cuEventElapsedTime, (float* milliseconds, Handle start, Handle end))           \
  X(encode_tiled, cuTensorMapEncodeTiled,                                                         \
    (void* map, int element, std::uint32_t rank, void* base, const std::uint64_t* extents,        \
     const std::uint64_t* strides_bytes, const std::uint32_t* box, const std::uint32_t* steps,    \
     int interleave, int swizzle, int promotion, int fill))

// Null with drivers before 12.4.
#define FLASHJIT_OPTIONAL_DRIVER_FUNCTIONS(X) X(function_load, cuFuncLoad, (Handle function))

struct Driver {
  // NOLINTNEXTLINE(bugprone-macro-parentheses)
#define FLASHJIT_DECLARE(name, symbol, parameters) Result(*name) parameters = nullptr;
  FLASHJIT_DRIVER_FUNCTIONS(FLASHJIT_DECLARE)
  FLASHJIT_OPTIONAL_DRIVER_FUNCTIONS(FLASHJIT_DECLARE)
#undef FLASHJIT_DECLARE
};

/// Opens libcuda.so.1 and initialises it on first use. Throws PlatformError, saying how to mend it.
const Driver& driver();

/// False without a driver or a GPU. A driver that is there but broken throws.
bool has_gpu();

/// The newest CUDA that the driver supports, such as 13000, or 0 without a driver. It does not
/// initialise CUDA, so the process can still fork.
int driver_version();

/// Throws PlatformError: "`action` failed", with the driver's name and words for `result`.
[[noreturn]] void fail_with(Result result, const std::string& action);

inline void check(Result result, const char* action) {
  if (result != kSuccess) [[unlikely]] {
    fail_with(result, action);
  }
}

}  // namespace flashjit::detail::cuda
