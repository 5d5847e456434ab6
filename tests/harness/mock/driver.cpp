// The mock libcuda's device, memory, streams and events. All work is done at once, in call order.
#include "mock/driver.hpp"

#include <array>
#include <charconv>
#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <map>
#include <mutex>

#include "device/memory.hpp"

namespace fj::harness {
namespace {

using Clock = std::chrono::steady_clock;

// A context is the address of its GPU's place here.
std::array<char, 8> primary_contexts;
thread_local std::array<char*, 16> contexts;
thread_local int contexts_pushed = 0;

/// The GPU of each buffer, by its start. Needs the lock of `guarded`.
std::map<cuda::Address, int>& owners() {
  static auto* const table = new std::map<cuda::Address, int>;
  return *table;
}

std::mutex driver_mutex;
thread_local std::array<char, 8192> last_reason;

void* buffer(cuda::Address address, std::size_t bytes) {
  require(bytes == 0 || find_buffer(address, bytes), "the range is not within one device buffer");
  return reinterpret_cast<void*>(address);
}

template <class T, class Value>
Result give(T* target, Value value) {
  *target = value;
  return cuda::kSuccess;
}

Result attempt(const std::function<void()>& call) try {
  call();
  return cuda::kSuccess;
} catch (const Refusal& refusal) {
  std::snprintf(last_reason.data(), last_reason.size(), "%s", refusal.reason.c_str());
  return refusal.result;
}

}  // namespace

Result guarded(const std::function<void()>& call) {
  const std::lock_guard lock(driver_mutex);
  return attempt([&] {
    require(contexts_pushed > 0, "no context is current", kInvalidContext);
    call();
  });
}

int setting(const char* name, int fallback) {
  const char* text = std::getenv(name);
  if (text == nullptr) return fallback;
  int value = 0;
  const char* end = std::from_chars(text, text + std::strlen(text), value).ptr;
  if (*end != '\0' || value < 1) {
    throw Refusal{kInvalidValue, std::string(name) + " must be a positive whole number"};
  }
  return value;
}

int num_multiprocessors() { return setting("FLASHJIT_HARNESS_MULTIPROCESSORS", 3); }
int capability() { return setting("FLASHJIT_HARNESS_CAPABILITY", 90); }

}  // namespace fj::harness

namespace flashjit::detail::cuda {

using fj::harness::attempt;
using fj::harness::buffer;
using fj::harness::Clock;
using fj::harness::contexts_pushed;
using fj::harness::give;
using fj::harness::guarded;
using fj::harness::require;

Result cuInit(unsigned) { return kSuccess; }
Result cuDriverGetVersion(int* version) { return give(version, 13000); }

Result cuGetErrorName(Result error, const char** text) {
  switch (error) {
    case fj::harness::kInvalidValue: return give(text, "CUDA_ERROR_INVALID_VALUE");
    case kErrorOutOfMemory: return give(text, "CUDA_ERROR_OUT_OF_MEMORY");
    case fj::harness::kInvalidDevice: return give(text, "CUDA_ERROR_INVALID_DEVICE");
    case fj::harness::kInvalidImage: return give(text, "CUDA_ERROR_INVALID_IMAGE");
    case fj::harness::kInvalidContext: return give(text, "CUDA_ERROR_INVALID_CONTEXT");
    case fj::harness::kNotFound: return give(text, "CUDA_ERROR_NOT_FOUND");
    case fj::harness::kLaunchFailed: return give(text, "CUDA_ERROR_LAUNCH_FAILED");
    default: return give(text, "CUDA_ERROR_UNKNOWN");
  }
}
Result cuGetErrorString(Result, const char** text) {
  return give(text, fj::harness::last_reason.data());
}

Result cuDeviceGetCount(int* count) {
  return attempt([&] {
    *count = fj::harness::setting("FLASHJIT_HARNESS_GPUS", 1);
    require(*count <= std::ssize(fj::harness::primary_contexts), "there can be at most 8 GPUs");
  });
}
Result cuDeviceGet(DeviceHandle* device, int ordinal) {
  *device = ordinal;
  int count = 0;
  cuDeviceGetCount(&count);
  return attempt(
      [&] { require(ordinal < count, "there is no such GPU", fj::harness::kInvalidDevice); });
}
Result cuDeviceGetName(char* name, int length, DeviceHandle) {
  return attempt([&] {
    if (fj::harness::capability() == 90) {
      std::snprintf(name, length, "Hopper emulated on the CPU");
    } else {
      std::snprintf(name, length, "Card %d emulated on the CPU", fj::harness::capability());
    }
  });
}
Result cuDeviceGetAttribute(int* value, int attribute, DeviceHandle) {
  return attempt([&] {
    switch (attribute) {
      case kAttributeMultiprocessors: *value = fj::harness::num_multiprocessors(); break;
      // Small, so that small problems too are cut into sections that fit it.
      case kAttributeL2Bytes: *value = 1 << 20; break;
      case kAttributeCapabilityMajor: *value = fj::harness::capability() / 10; break;
      case kAttributeCapabilityMinor: *value = fj::harness::capability() % 10; break;
      default: require(false, "the test harness does not know this attribute");
    }
  });
}

Result cuDevicePrimaryCtxRetain(Handle* context, DeviceHandle device) {
  return give(context, &fj::harness::primary_contexts.at(device));
}
Result cuDevicePrimaryCtxRelease_v2(DeviceHandle) { return kSuccess; }
Result cuCtxGetCurrent(Handle* context) {
  return give(context, contexts_pushed > 0 ? fj::harness::contexts[contexts_pushed - 1] : nullptr);
}
Result cuCtxPushCurrent_v2(Handle context) {
  fj::harness::contexts.at(contexts_pushed++) = static_cast<char*>(context);
  return kSuccess;
}
Result cuCtxPopCurrent_v2(Handle* context) {
  if (context != nullptr) cuCtxGetCurrent(context);
  return guarded([] { --contexts_pushed; });
}
Result cuCtxGetStreamPriorityRange(int* least, int* greatest) {
  *least = 0;
  return give(greatest, -5);
}
Result cuThreadExchangeStreamCaptureMode(int*) { return kSuccess; }

Result cuMemAlloc_v2(Address* memory, std::size_t bytes) {
  return guarded([&] {
    require(bytes > 0, "a buffer cannot be empty");
    *memory = reinterpret_cast<Address>(fj::harness::allocate(bytes));
    require(*memory != 0, "out of memory", kErrorOutOfMemory);
    fj::harness::owners()[*memory] = static_cast<int>(fj::harness::contexts[contexts_pushed - 1] -
                                                      fj::harness::primary_contexts.data());
  });
}
Result cuPointerGetAttributes(unsigned count, int* kinds, void** answers, Address memory) {
  const std::lock_guard lock(fj::harness::driver_mutex);
  const bool known = fj::harness::find_buffer(memory, 1).has_value();
  for (unsigned i = 0; i < count; ++i) {
    int& answer = *static_cast<int*>(answers[i]) = 0;
    if (known && kinds[i] == kPointerMemoryType) answer = kMemoryDevice;
    if (known && kinds[i] == kPointerDevice) {
      answer = std::prev(fj::harness::owners().upper_bound(memory))->second;
    }
  }
  return kSuccess;
}
Result cuMemFree_v2(Address memory) {
  return guarded([&] {
    require(memory == 0 || fj::harness::release(memory), "not a buffer");
    fj::harness::owners().erase(memory);
  });
}
// Every buffer lies in host memory anyway.
Result cuMemHostAlloc(void** memory, std::size_t bytes, unsigned) {
  Address address = 0;
  const Result result = cuMemAlloc_v2(&address, bytes);
  *memory = reinterpret_cast<void*>(address);
  return result;
}
Result cuMemFreeHost(void* memory) { return cuMemFree_v2(reinterpret_cast<Address>(memory)); }
Result cuMemcpyHtoD_v2(Address target, const void* host, std::size_t bytes) {
  return guarded([&] { std::memcpy(buffer(target, bytes), host, bytes); });
}
Result cuMemcpyDtoH_v2(void* host, Address source, std::size_t bytes) {
  return guarded([&] { std::memcpy(host, buffer(source, bytes), bytes); });
}
Result cuMemcpyHtoDAsync_v2(Address target, const void* host, std::size_t bytes, Handle) {
  return cuMemcpyHtoD_v2(target, host, bytes);
}
Result cuMemcpyDtoHAsync_v2(void* host, Address source, std::size_t bytes, Handle) {
  return cuMemcpyDtoH_v2(host, source, bytes);
}
Result cuMemcpyDtoDAsync_v2(Address target, Address source, std::size_t bytes, Handle) {
  return guarded([&] { std::memmove(buffer(target, bytes), buffer(source, bytes), bytes); });
}
Result cuMemsetD8Async(Address target, unsigned char value, std::size_t bytes, Handle) {
  return guarded([&] { std::memset(buffer(target, bytes), value, bytes); });
}

Result cuStreamCreateWithPriority(Handle* stream, unsigned, int) {
  return guarded([&] { *stream = new char; });
}
Result cuStreamDestroy_v2(Handle stream) {
  delete static_cast<char*>(stream);
  return kSuccess;
}
Result cuStreamQuery(Handle) { return kSuccess; }
Result cuStreamSynchronize(Handle) { return kSuccess; }
Result cuStreamWaitEvent(Handle, Handle, unsigned) { return kSuccess; }

Result cuEventCreate(Handle* event, unsigned) {
  return guarded([&] { *event = new Clock::time_point; });
}
Result cuEventDestroy_v2(Handle event) {
  delete static_cast<Clock::time_point*>(event);
  return kSuccess;
}
Result cuEventRecord(Handle event, Handle) {
  return give(static_cast<Clock::time_point*>(event), Clock::now());
}
Result cuEventQuery(Handle) { return kSuccess; }
Result cuEventSynchronize(Handle) { return kSuccess; }
Result cuEventElapsedTime(float* milliseconds, Handle start, Handle end) {
  const auto span = *static_cast<Clock::time_point*>(end) - *static_cast<Clock::time_point*>(start);
  return give(milliseconds, std::chrono::duration<float, std::milli>(span).count());
}

}  // namespace flashjit::detail::cuda
