#pragma once

#include <cstddef>
#include <span>
#include <string>
#include <string_view>

#include "flashjit/engine.hpp"
#include "flashjit/flashjit.h"
#include "runtime/arguments/binding_list.hpp"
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
  std::string slots{};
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

/// A call that still reads its lists of bindings from the caller's arrays.
template <class Arguments>
struct Call {
  Arguments arguments;
  BindingLists lists;
};

Call<ForwardArguments> to_call(const flashjit_forward_arguments* pointer);
Call<BackwardArguments> to_call(const flashjit_backward_arguments* pointer);
Call<DecodeArguments> to_call(const flashjit_decode_arguments* pointer);

AppendArguments to_append(const flashjit_append_arguments* pointer);
/// Without the parts.
MergeArguments to_merge(const flashjit_merge_arguments& given);
Partial to_partial(const flashjit_partial& given);

template <class Binding, class Value>
std::vector<Binding> copied(BindingList<Value> list) {
  std::vector<Binding> bindings;
  for (std::size_t i = 0; i < list.size(); ++i) {
    bindings.emplace_back(std::string(list[i].first), list[i].second);
  }
  return bindings;
}

/// For the functions that allocate anyway.
template <class Given>
auto to_arguments(const Given* given) {
  auto call = to_call(given);
  call.arguments.inputs = copied<InputBinding>(call.lists.inputs);
  call.arguments.scalars = copied<ScalarBinding>(call.lists.scalars);
  if constexpr (requires { given->dinputs; }) {
    call.arguments.dinputs = copied<InputBinding>(call.lists.dinputs);
  }
  return call.arguments;
}

/// From flashjit_shape or flashjit_plan_options.
template <class Given>
Shape to_shape(const Given& given) {
  return {.batch = given.batch == 0 ? 1 : given.batch,
          .heads = given.heads == 0 ? 1 : given.heads,
          .kv_heads = given.kv_heads,
          .seq_q = given.seq_q,
          .seq_k = given.seq_k};
}

int to_int(std::int64_t value, std::string_view name);
Tensor to_tensor(const flashjit_tensor& tensor, std::string_view name);
BindingList<Tensor> to_inputs(const flashjit_input* first, std::size_t count,
                              std::string_view list);
BindingList<Number> to_scalars(const flashjit_scalar* scalars, std::size_t count);
PlanOptions to_plan_options(const flashjit_plan_options& options);
EngineOptions to_engine_options(const flashjit_engine_options* given);

}  // namespace flashjit::detail::c
