// Appended to every unit: the descriptions of its kernels, and the functions that the compiler's
// instrumentation calls.
#pragma once

#include "harness/machine.cuh"

namespace fj::harness {

template <auto Kernel, class First, class... Rest>
FJ_UNCHECKED void call_with(void** parameters) {
  static_assert(sizeof...(Rest) <= 1, "the harness passes one or two parameters");
  Kernel(*static_cast<const First*>(parameters[0]), *static_cast<const Rest*>(parameters[1])...);
}

// The arguments after the kernel are its launch bounds.
template <auto Kernel, class... Parameters>
constexpr Entry describe(void (*)(Parameters...), int max_threads, int /*resident_blocks*/ = 1) {
  return {call_with<Kernel, Parameters...>, max_threads, int{(sizeof(Parameters) + ...)}};
}

}  // namespace fj::harness

#define FJ_HARNESS_ENTRY(kernel, ...)                                                         \
  extern "C" __attribute__((visibility("default"))) const fj::harness::Entry entry_##kernel = \
      fj::harness::describe<kernel>(kernel, __VA_ARGS__);

#define FJ_HOOK extern "C" __attribute__((used)) FJ_UNCHECKED void
#define FJ_ACCESS_HOOK(name, parameters, size, verb)                 \
  FJ_HOOK __asan_##name##_noabort parameters {                       \
    using namespace fj::harness;                                     \
    const auto address = reinterpret_cast<Address>(pointer);         \
    if (address - running.stack.begin < running.stack.bytes) return; \
    check_access(address, size, verb);                               \
  }
#define FJ_ACCESS_HOOKS(bytes)                                 \
  FJ_ACCESS_HOOK(load##bytes, (void* pointer), bytes, "reads") \
  FJ_ACCESS_HOOK(store##bytes, (void* pointer), bytes, "writes")

FJ_ACCESS_HOOKS(1)
FJ_ACCESS_HOOKS(2)
FJ_ACCESS_HOOKS(4)
FJ_ACCESS_HOOKS(8)
FJ_ACCESS_HOOKS(16)
FJ_ACCESS_HOOK(loadN, (void* pointer, long bytes), bytes, "reads")
FJ_ACCESS_HOOK(storeN, (void* pointer, long bytes), bytes, "writes")
FJ_HOOK __asan_handle_no_return() {}

FJ_HOOK __ubsan_handle_type_mismatch_v1(void*, void* pointer) {
  fj::harness::fault("uses the address %p, which is misaligned for its type", pointer);
}
FJ_HOOK __ubsan_handle_out_of_bounds(void*, void* index) {
  fj::harness::fault("indexes an array out of its bounds, with %d",
                     static_cast<int>(reinterpret_cast<long>(index)));
}
FJ_HOOK __ubsan_handle_divrem_overflow(void*, void*, void*) {
  fj::harness::fault("divides an integer by zero");
}
