// Compares our declarations of the driver and NVRTC with NVIDIA's own headers.
#include <cuda.h>
#include <nvrtc.h>

#include <string_view>
#include <type_traits>

#include "runtime/cuda/driver.hpp"
#include "runtime/cuda/nvrtc.hpp"

// Older toolkits lack some of what we call.
#if CUDA_VERSION >= 12040

namespace flashjit::detail {
namespace {

/// What one of NVIDIA's types is to us: an enumeration is an int, and a handle a `void*`.
template <class T>
struct Plain {
  using Type = std::conditional_t<std::is_enum_v<T>, int, T>;
  static_assert(sizeof(Type) == sizeof(T));
};
template <class T>
struct Plain<T*> {
  using Type = typename Plain<T>::Type*;
};
template <class T>
  requires std::is_class_v<T> || std::is_void_v<T>
struct Plain<T*> {
  using Type = std::conditional_t<std::is_const_v<T>, const void*, void*>;
};
template <class Result, class... Parameters>
struct Plain<Result (*)(Parameters...)> {
  using Type = typename Plain<Result>::Type (*)(typename Plain<Parameters>::Type...);
};

template <class Ours, class Theirs>
constexpr bool kAgree = std::is_same_v<Ours, typename Plain<Theirs>::Type>;

// A name that cuda.h redirects is an outdated entry point. The one exception has the same
// signature, and its successor would need a driver for CUDA 12.8.
constexpr bool is_current(std::string_view ours, std::string_view redirected) {
  return ours == redirected || ours == "cuEventElapsedTime";
}

#define TEXT_OF(symbol) #symbol
#define CHECK_DRIVER(name, symbol, parameters)                              \
  static_assert(kAgree<decltype(cuda::Driver::name), decltype(&(symbol))>); \
  static_assert(is_current(#symbol, TEXT_OF(symbol)));
#define CHECK_NVRTC(name, symbol, result, parameters) \
  static_assert(kAgree<decltype(nvrtc::Library::name), decltype(&(symbol))>);
FLASHJIT_DRIVER_FUNCTIONS(CHECK_DRIVER)
FLASHJIT_OPTIONAL_DRIVER_FUNCTIONS(CHECK_DRIVER)
FLASHJIT_NVRTC_FUNCTIONS(CHECK_NVRTC)

static_assert(cuda::kSuccess == CUDA_SUCCESS);
static_assert(cuda::kErrorOutOfMemory == CUDA_ERROR_OUT_OF_MEMORY);
static_assert(cuda::kErrorStubLibrary == CUDA_ERROR_STUB_LIBRARY);
static_assert(cuda::kErrorNoDevice == CUDA_ERROR_NO_DEVICE);
static_assert(cuda::kErrorNotReady == CUDA_ERROR_NOT_READY);
static_assert(cuda::kAttributeMultiprocessors == CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT);
static_assert(cuda::kAttributeL2Bytes == CU_DEVICE_ATTRIBUTE_L2_CACHE_SIZE);
static_assert(cuda::kAttributeCapabilityMajor == CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR);
static_assert(cuda::kAttributeCapabilityMinor == CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR);
static_assert(cuda::kFunctionMaxDynamicSharedBytes ==
              CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES);
static_assert(cuda::kStreamNonBlocking == CU_STREAM_NON_BLOCKING);
static_assert(cuda::kEventDisableTiming == CU_EVENT_DISABLE_TIMING);
static_assert(cuda::kCaptureModeRelaxed == CU_STREAM_CAPTURE_MODE_RELAXED);
static_assert(cuda::kTensorMapUint8 == CU_TENSOR_MAP_DATA_TYPE_UINT8);
static_assert(cuda::kPointerMemoryType == CU_POINTER_ATTRIBUTE_MEMORY_TYPE);
static_assert(cuda::kPointerIsManaged == CU_POINTER_ATTRIBUTE_IS_MANAGED);
static_assert(cuda::kPointerDevice == CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL);
static_assert(cuda::kMemoryDevice == CU_MEMORYTYPE_DEVICE);
static_assert(cuda::kHostAllocateMapped == CU_MEMHOSTALLOC_DEVICEMAP);
static_assert(cuda::kTensorMapUint16 == CU_TENSOR_MAP_DATA_TYPE_UINT16);
static_assert(cuda::kTensorMapFloat32 == CU_TENSOR_MAP_DATA_TYPE_FLOAT32);
static_assert(cuda::kTensorMapInterleaveNone == CU_TENSOR_MAP_INTERLEAVE_NONE);
static_assert(cuda::kTensorMapSwizzle128 == CU_TENSOR_MAP_SWIZZLE_128B);
static_assert(cuda::kTensorMapL2Promotion128 == CU_TENSOR_MAP_L2_PROMOTION_L2_128B);
static_assert(cuda::kLaunchStartsEarly == CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION);
static_assert(sizeof(cuda::LaunchAttribute) == sizeof(CUlaunchAttribute));
static_assert(offsetof(cuda::LaunchAttribute, value) == offsetof(CUlaunchAttribute, value));
static_assert(sizeof(cuda::LaunchConfig) == sizeof(CUlaunchConfig));
static_assert(offsetof(cuda::LaunchConfig, num_attributes) == offsetof(CUlaunchConfig, numAttrs));
static_assert(cuda::kTensorMapFillZero == CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
static_assert(sizeof(CUtensorMap) == 128 && alignof(CUtensorMap) <= 128);

static_assert(nvrtc::kSuccess == NVRTC_SUCCESS);
static_assert(nvrtc::kErrorInvalidOption == NVRTC_ERROR_INVALID_OPTION);
static_assert(nvrtc::kErrorCompilation == NVRTC_ERROR_COMPILATION);

}  // namespace
}  // namespace flashjit::detail

#endif
