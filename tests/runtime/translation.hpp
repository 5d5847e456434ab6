#pragma once

#include <array>

#include <doctest/doctest.h>

#include "flashjit/flashjit.hpp"
#include "runtime/api/plan_state.hpp"

/// Made-up tensors, for tests of the checks that never read them.
namespace flashjit::test {

/// Counted by this program's operator new.
inline thread_local int num_allocations = 0;

/// An address of its own for each tensor. Checking never reads it.
inline void* address(int number) {
  alignas(256) static std::array<std::array<std::byte, 256>, 16> memory;
  return memory.at(number).data();
}

inline Tensor tensor(int number, DType dtype, std::initializer_list<std::int64_t> shape,
                     std::initializer_list<std::int64_t> strides = {}) {
  return {address(number), dtype, shape, strides};
}

inline detail::Device& cpu_device() {
  static const Engine engine({.device = DeviceKind::cpu, .cpu_threads = 1});
  return *detail::device_of(engine);
}

inline detail::Translator translator_for(const Variant& variant,
                                         const PlanOptions& options = {.backward = true}) {
  return {detail::analyse_for_plan(variant, options), options, cpu_device()};
}

using Strides = std::array<long long, 3>;
inline Strides strides_of(const fj::Rows& rows) {
  return {rows.batch_stride, rows.row_stride, rows.head_stride};
}

template <class Arguments>
void check_refused(const detail::Translator& translator, const Arguments& arguments,
                   const char* message) {
  CHECK_THROWS_WITH_AS((void)translator.translate(arguments), doctest::Contains(message),
                       InvalidArgument);
}

// Makes one change to `a`, a copy of `valid`, and expects `message` of `translator`.
#define REFUSED(message, ...)              \
  {                                        \
    auto a = valid;                        \
    __VA_ARGS__;                           \
    check_refused(translator, a, message); \
  }

}  // namespace flashjit::test
