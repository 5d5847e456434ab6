#include <array>
#include <cmath>
#include <cstdlib>
#include <new>

#include "tests/runtime/translation.hpp"

#ifdef FLASHJIT_SANITIZED
// A sanitizer has an operator new of its own, and reports each allocation.
extern "C" int __sanitizer_install_malloc_and_free_hooks(void (*)(const volatile void*,
                                                                  std::size_t),
                                                         void (*)(const volatile void*));
const int kHooks = __sanitizer_install_malloc_and_free_hooks(
    [](const volatile void*, std::size_t) { ++flashjit::test::num_allocations; },
    [](const volatile void*) {});
#else
void* operator new(std::size_t bytes) {
  ++flashjit::test::num_allocations;
  if (void* memory = std::malloc(bytes > 0 ? bytes : 1)) return memory;
  throw std::bad_alloc();
}
void operator delete(void* memory) noexcept { std::free(memory); }
void operator delete(void* memory, std::size_t) noexcept { std::free(memory); }
#endif

namespace flashjit::test {
namespace {

Variant plain() { return Variant().head_dim(64).value_head_dim(32); }

Variant rich() {
  const Input bias("bias", fp32, 2);
  const Scalar reach("reach", ValueType::integer);
  const Scalar gain("gain", ValueType::real, 0.5);
  return plain()
      .score(dsl::score * gain + bias(dsl::q, dsl::kv))
      .mask(dsl::q - dsl::kv < reach)
      .sinks(true)
      .dropout(0.25);
}

/// Valid arguments: batch 2, 5 queries, 7 keys, 4 and 2 heads.
template <class Arguments>
Arguments shared_arguments(bool for_rich) {
  Arguments arguments;
  arguments.q = tensor(0, bf16, {2, 5, 4, 64});
  arguments.k = tensor(1, bf16, {2, 7, 2, 64});
  arguments.v = tensor(2, bf16, {2, 7, 2, 32});
  arguments.out = tensor(3, bf16, {2, 5, 4, 32});
  arguments.lse = tensor(4, fp32, {2, 4, 5});
  if (for_rich) {
    arguments.sinks = tensor(5, bf16, {4});
    arguments.dropout_seed = tensor(6, DType::int64, {2});
    arguments.inputs = {{"bias", tensor(7, fp32, {5, 7})}};
    arguments.scalars = {{"reach", 3}};
  }
  return arguments;
}

ForwardArguments forward_arguments(bool for_rich = false) {
  return shared_arguments<ForwardArguments>(for_rich);
}

BackwardArguments backward_arguments(bool for_rich = false) {
  auto arguments = shared_arguments<BackwardArguments>(for_rich);
  arguments.dout = tensor(8, bf16, {2, 5, 4, 32});
  arguments.dq = tensor(9, bf16, {2, 5, 4, 64});
  arguments.dk = tensor(10, bf16, {2, 7, 2, 64});
  arguments.dv = tensor(11, bf16, {2, 7, 2, 32});
  if (for_rich) arguments.dinputs = {{"bias", tensor(12, fp32, {5, 7})}};
  return arguments;
}

PlanOptions with_bias_gradient() { return {.backward = true, .input_gradients = {{"bias", 35}}}; }

TEST_CASE("every layout becomes batch, row and head strides") {
  ForwardArguments a = forward_arguments();
  detail::ForwardCall call = translator_for(plain()).translate(a);
  CHECK(strides_of(call.q) == Strides{1280, 256, 64});
  CHECK(strides_of(call.lse.rounded) == Strides{20, 1, 5});
  CHECK(call.problem.scale == 0.125F);

  a = {.q = tensor(0, bf16, {2, 4, 5, 64}),
       .k = tensor(1, bf16, {2, 2, 7, 64}),
       .v = tensor(2, bf16, {2, 2, 7, 32}),
       .out = tensor(3, fp32, {2, 4, 5, 32})};
  call = translator_for(plain().layout(Layout::bhsd)).translate(a);
  CHECK(strides_of(call.q) == Strides{1280, 64, 320});
  CHECK(call.out.type == fj::FloatType::fp32);
  CHECK(call.lse.rounded.data == nullptr);
  CHECK(call.problem.kv.rows == 7);
  CHECK(call.problem.kv_heads == 2);
}

TEST_CASE("packed sequences take their number from cu_seqlens") {
  const auto translator = translator_for(plain().layout(Layout::thd));
  const ForwardArguments valid{.q = tensor(0, bf16, {5, 4, 64}),
                               .k = tensor(1, bf16, {7, 2, 64}),
                               .v = tensor(2, bf16, {7, 2, 32}),
                               .out = tensor(3, bf16, {5, 4, 32}),
                               .lse = tensor(4, fp32, {4, 5}),
                               .cu_seqlens_q = tensor(5, DType::int32, {4}),
                               .cu_seqlens_k = tensor(6, DType::int32, {4})};
  const detail::ForwardCall call = translator.translate(valid);
  CHECK(call.problem.batch == 3);
  CHECK(strides_of(call.q) == Strides{0, 256, 64});
  CHECK(strides_of(call.lse.rounded) == Strides{0, 1, 5});
  REFUSED("cu_seqlens_k is missing", a.cu_seqlens_k = {});
  REFUSED("cu_seqlens_q has the type int64; expected int32", a.cu_seqlens_q.dtype = DType::int64);
  REFUSED("cu_seqlens_k has 3 entries; expected 4", a.cu_seqlens_k.shape[0] = 3);
  REFUSED("cu_seqlens_q has the shape [0]", a.cu_seqlens_q.shape[0] = 0);
  REFUSED("cu_seqlens_q has the strides [2]", a.cu_seqlens_q.strides[0] = 2);
  REFUSED("lse has the shape [5, 4]; expected [4, 5]", a.lse = tensor(4, fp32, {5, 4}));
}

TEST_CASE("a wrong tensor is refused by name") {
  const auto translator = translator_for(plain());
  const ForwardArguments valid = forward_arguments();
  REFUSED("q is missing", a.q = {});
  REFUSED("out is missing", a.out = {});
  REFUSED("k has the type fp16; expected bf16", a.k.dtype = fp16);
  REFUSED("out has the type fp16; expected bf16 or fp32", a.out.dtype = fp16);
  REFUSED("lse has the type bf16; expected fp32", a.lse.dtype = bf16);
  REFUSED("q has the shape [5, 4, 64]; expected 4 axes", a.q = tensor(0, bf16, {5, 4, 64}));
  REFUSED("q has the shape [2, 5, 4, 32]; expected [2, 5, 4, 64]", a.q.shape[3] = 32);
  REFUSED("k has the shape [1, 7, 2, 64]; expected [2, 7, 2, 64]", a.k.shape[0] = 1);
  REFUSED("v has the shape [2, 6, 2, 32]; expected [2, 7, 2, 32]", a.v.shape[1] = 6);
  REFUSED("k has 3 heads; expected a divisor of the 4", a.k.shape[2] = a.v.shape[2] = 3);
  REFUSED("expected from 1 to 65536 heads", a.k.shape[2] = 0);
  REFUSED("a length from 0 to 268435456", a.q.shape[1] = (1 << 28) + 1);
  REFUSED("v has the shape [2, 7, 2, 32] but null data", a.v.data = nullptr);
  REFUSED("lse is not aligned", a.lse.data = static_cast<char*>(a.lse.data) + 2);
  REFUSED("q has the strides [1280, 256, 64, 2]; expected the last to be 1", a.q.strides[3] = 2);
  REFUSED("k has the strides [896, -128, 64, 1]; expected each", a.k.strides[1] = -128);
  REFUSED("out is written, but its strides [0,", a.out.strides[0] = 0);
  REFUSED("out is written, but its strides [640, 96,", a.out.strides[1] = 96);
  REFUSED("lse is written", a.lse.strides[1] = 4);
  REFUSED("out starts at the same address as q", a.out.data = a.q.data);
  REFUSED("scale is nan", a.scale = NAN);
}

TEST_CASE("rows must start at the device's alignment") {
  const detail::Views views(Layout::bshd, 16, cpu_device());
  const auto view = [&](const Tensor& q) {
    return views.vectors("q", q, views.extents_of("q", q), 64, detail::Access::read);
  };
  CHECK_THROWS_WITH(view({static_cast<char*>(address(0)) + 2, bf16, {1, 5, 4, 64}}),
                    "q starts 2 bytes past a multiple of 16; expected an alignment of 16 bytes");
  CHECK_THROWS_WITH(view(tensor(0, bf16, {1, 5, 4, 64}, {0, 260, 64, 1})),
                    doctest::Contains("multiples of 8, for an alignment of 16 bytes"));
  CHECK(strides_of(view(tensor(0, bf16, {1, 5, 1, 64}, {-3, 72, 5, 1}))) == Strides{64, 72, 64});
}

TEST_CASE("what is only read may be broadcast, and what is empty may be null") {
  const auto translator = translator_for(plain());
  BackwardArguments a = backward_arguments();
  a.dout.strides = {0, 0, 0, 1};
  a.dlse = tensor(12, fp32, {2, 4, 5}, {0, 0, 0});
  a.k = a.dk = {nullptr, bf16, {2, 0, 2, 64}, {0, 0, 0, 0}};
  a.v = a.dv = {nullptr, bf16, {2, 0, 2, 32}};
  const detail::BackwardCall call = translator.translate(a);
  CHECK(strides_of(call.dout) == Strides{0, 0, 0});
  CHECK(strides_of(call.dlse) == Strides{0, 0, 0});
  CHECK(call.problem.kv.total == 0);
  CHECK(call.dk.data != nullptr);
}

TEST_CASE("an argument that the variant has no use for is refused") {
  const auto translator = translator_for(plain());
  const BackwardArguments valid = backward_arguments();
  const Tensor any = tensor(13, fp32, {4});
  REFUSED("sinks is given, but the variant has no sinks", a.sinks = any);
  REFUSED("dsinks is given", a.dsinks = any);
  REFUSED("dropout_seed is given, but the variant has no dropout", a.dropout_seed = any);
  REFUSED("cu_seqlens_k is given, but the layout is not thd", a.cu_seqlens_k = any);
  REFUSED("inputs has 'x', which the plan does not know", a.inputs = {{"x", any}});
  REFUSED("dinputs has 'x'", a.dinputs = {{"x", any}});
  REFUSED("scalars has 'x'", a.scalars = {{"x", 1}});
  check_refused(translator_for(plain(), {}), valid, "the backward pass was not planned");
  check_refused(translator_for(plain(), {.forward = false, .backward = true}), forward_arguments(),
                "the forward pass was not planned");
}

TEST_CASE("inputs, scalars, sinks and dropout are bound and checked") {
  const auto translator = translator_for(rich());
  const ForwardArguments valid = forward_arguments(true);
  const detail::ForwardCall call = translator.translate(valid);
  const int reach = rich().scalars().at(0).name() == "reach" ? 0 : 1;
  CHECK(call.bindings.scalars[reach].integer == 3);
  CHECK(call.bindings.scalars[1 - reach].real == 0.5F);
  CHECK(call.bindings.inputs[0].strides[0] == 7);
  CHECK(call.bindings.inputs[0].sizes[1] == 7);
  CHECK(call.problem.dropout.threshold == 1U << 30);
  CHECK(call.problem.dropout.keep_scale == 4.0F / 3);

  REFUSED("the input 'bias' is missing; expected a tensor of fp32 and rank 2", a.inputs = {});
  REFUSED("inputs has 'bias' twice", a.inputs.push_back(a.inputs[0]));
  REFUSED("'Bias', which the plan does not know; expected 'bias'", a.inputs[0].name = "Bias");
  REFUSED("'bias' has the type bf16; expected fp32", a.inputs[0].tensor.dtype = bf16);
  REFUSED("'bias' has the shape [5]; expected rank 2", a.inputs[0].tensor.rank = 1);
  REFUSED("'bias' has the shape [0, 7]; expected at least one", a.inputs[0].tensor.shape[0] = 0);
  REFUSED("the scalar 'reach' is missing", a.scalars = {});
  REFUSED("scalars has 'reach' twice", a.scalars.push_back(a.scalars[0]));
  REFUSED("'reach' is 2147483648; expected an integer", a.scalars[0].value = 1L << 31);
  REFUSED("'reach' is 2.5; expected an integer", a.scalars[0].value = 2.5);
  REFUSED("'gain' is 1e+300; expected a number that fp32", a.scalars.emplace_back("gain", 1e300));
  REFUSED("sinks is missing", a.sinks = {});
  REFUSED("sinks has the type fp64", a.sinks.dtype = DType::fp64);
  REFUSED("sinks has the shape [4]; expected [all query heads], from 6",
          a.placement.head_offset = 2);
  REFUSED("dropout_seed is missing", a.dropout_seed = {});
  REFUSED("dropout_seed has the shape [1]; expected [2]", a.dropout_seed.shape[0] = 1);
}

TEST_CASE("a partial result is fp32, leaves the sinks out and lies within its whole") {
  const auto translator = translator_for(rich());
  ForwardArguments valid = forward_arguments(true);
  valid.out.dtype = fp32;
  valid.partial = true;
  valid.previous = {valid.out, valid.lse};
  valid.placement = {.q = {.start = 10}, .kv = {.start = 7, .total = 21}};
  const detail::ForwardCall call = translator.translate(valid);
  CHECK(call.sinks.data == nullptr);
  CHECK(call.previous_out.data == call.out.data);
  CHECK(call.problem.q.total == 15);
  CHECK(call.problem.kv.total == 21);

  REFUSED("out has the type bf16; expected fp32, as partial is set", a.out.dtype = bf16);
  REFUSED("lse is missing", a.lse = {});
  REFUSED("previous.out has the type bf16; expected fp32", a.previous.out.dtype = bf16);
  REFUSED("previous.out is missing", a.previous.out = {});
  REFUSED("previous.lse is missing", a.previous.lse = {});
  REFUSED("previous.out starts at the same address as out", a.partial = false, a.out.dtype = bf16);
  REFUSED("placement.kv.total is 13; expected from 14", a.placement.kv.total = 13);
  REFUSED("placement.q.start is -1", a.placement.q.start = -1);
  REFUSED("placement.batch_offset is 268435455", a.placement.batch_offset = (1 << 28) - 1);
}

TEST_CASE("gradients are checked against what they are gradients of") {
  const auto translator = translator_for(rich(), with_bias_gradient());
  const BackwardArguments valid = backward_arguments(true);
  CHECK(translator.translate(valid).dinputs[0].num_elements == 35);
  REFUSED("dout has the type fp32; expected bf16", a.dout.dtype = fp32);
  REFUSED("dv is missing", a.dv = {});
  REFUSED("dk has the shape [2, 7, 4, 64]; expected [2, 7, 2, 64]", a.dk.shape[2] = 4);
  REFUSED("dq has the type bf16; expected fp32, as accumulate.dq", a.accumulate.dq = true);
  REFUSED("dk has the type bf16; expected fp32, as accumulate.dkv", a.accumulate.dkv = true);
  REFUSED("dv starts at the same address as dk", a.dv.data = a.dk.data);
  REFUSED("dsinks has the shape [5]; expected [4]", a.dsinks = tensor(13, fp32, {5}));
  REFUSED("dsinks is written", a.dsinks = tensor(13, fp32, {4}, {0}));
  REFUSED("the gradient of 'bias' is missing", a.dinputs = {});
  REFUSED("'bias' has the shape [4, 7]; expected the input's", a.dinputs[0].tensor.shape[0] = 4);
  REFUSED("expected it to be contiguous", a.dinputs[0].tensor.strides = {1, 5});
}

TEST_CASE("checking a valid call allocates nothing") {
  const auto translator = translator_for(rich(), with_bias_gradient());
  const ForwardArguments forward = forward_arguments(true);
  const BackwardArguments backward = backward_arguments(true);
  const int before = num_allocations;
  (void)translator.translate(forward);
  (void)translator.translate(backward);
  const int after = num_allocations;
  CHECK(before > 0);
  CHECK(after == before);
}

}  // namespace
}  // namespace flashjit::test
