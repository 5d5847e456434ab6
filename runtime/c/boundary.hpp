#pragma once

#include <cstddef>
#include <span>
#include <string>
#include <string_view>

#include "flashjit/engine.hpp"
#include "flashjit/flashjit.h"
#include "support/fail.hpp"

// NOLINTBEGIN(readability-identifier-naming): the C interface names these.
struct flashjit_engine {
  flashjit::Engine engine;
  std::string device_name;
};

struct flashjit_variant {
  flashjit::Variant variant;
  std::string json;
};

struct flashjit_plan {
  flashjit::Plan plan;
};
// NOLINTEND(readability-identifier-naming)

/// What every function of the C interface needs in order to take C's values and give C's errors.
namespace flashjit::detail::c {

/// Keeps the message of the exception being handled for flashjit_last_error.
flashjit_status report_current_exception() noexcept;

template <class Body>
flashjit_status guarded(const Body& body) noexcept {
  try {
    body();
    return FLASHJIT_OK;
  } catch (...) {
    return report_current_exception();
  }
}

template <class T>
T& required(T* pointer, std::string_view name) {
  if (pointer == nullptr) fail("{} is null", name);
  return *pointer;
}

/// Leaves `*result` null if `make` fails, so that a caller can destroy it either way.
template <class Handle, class Make>
flashjit_status create(Handle** result, std::string_view name, const Make& make) noexcept {
  return guarded([&] {
    required(result, name) = nullptr;
    *result = new Handle(make());
  });
}

template <class T>
std::span<const T> array_of(const T* first, std::size_t count, std::string_view name) {
  if (first == nullptr && count > 0) fail("{} is null, but num_{} is {}", name, name, count);
  return {first, count};
}

/// The name of an entry of the array `list`.
std::string entry_name(const char* name, std::string_view list);

/// Copies a struct that the caller may have built against another release, in which it had at least
/// `first_size` bytes.
void copy_struct(const void* given, std::size_t first_size, std::span<std::byte> copy,
                 std::string_view name);

/// Members that the caller's release lacks are zero.
template <class Struct>
Struct checked(const Struct* given, std::string_view name,
               std::size_t first_size = sizeof(Struct)) {
  Struct copy{};
  copy_struct(&required(given, name), first_size, std::as_writable_bytes(std::span(&copy, 1)),
              name);
  return copy;
}

int to_int(std::int64_t value, std::string_view name);
std::vector<ScalarBinding> to_scalars(const flashjit_scalar* scalars, std::size_t count);
Tensor to_tensor(const flashjit_tensor& tensor, std::string_view name);
ForwardArguments to_arguments(const flashjit_forward_arguments* given);
BackwardArguments to_arguments(const flashjit_backward_arguments* given);
DecodeArguments to_arguments(const flashjit_decode_arguments* given);
Shape to_shape(const flashjit_plan_options& options);
PlanOptions to_plan_options(const flashjit_plan_options& options);
EngineOptions to_engine_options(const flashjit_engine_options* given);

}  // namespace flashjit::detail::c
