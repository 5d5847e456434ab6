#include <array>

#include "runtime/c/boundary.hpp"
#include "tests/runtime/translation.hpp"

namespace flashjit::test {
namespace {

// The names are too long for a std::string to hold in itself.
constexpr const char* kEntry = R"json({
  "dtype": "fp32", "head_dim": 8, "passes": ["forward", "backward", "decode"],
  "mask": "scalar keys_before_the_query: int; window(keys_before_the_query, 0)",
  "score": "score + bias_for_each_of_the_keys[kv]",
  "input_gradients": {"bias_for_each_of_the_keys": 1}})json";

TEST_CASE("the C interface adds no allocation to a call") {
  const flashjit_engine_options options{sizeof options, FLASHJIT_DEVICE_CPU, 0, nullptr, 1};
  const flashjit_shape shape{1, 1, 1, 1, 1};
  flashjit_engine* engine = nullptr;
  flashjit_plan* plan = nullptr;
  REQUIRE(flashjit_engine_create(&options, &engine) == FLASHJIT_OK);
  const flashjit_status status = flashjit_plan_from_json(engine, kEntry, &shape, nullptr, &plan);
  REQUIRE_MESSAGE(status == FLASHJIT_OK, std::string(flashjit_last_error()));
  std::size_t bytes = 0;
  REQUIRE(flashjit_plan_workspace_bytes(plan, &bytes) == FLASHJIT_OK);
  const Buffer workspace = Engine({.device = DeviceKind::cpu}).allocate(bytes);

  std::array<std::array<float, 8>, 7> memory{};
  const auto row = [&](std::size_t i) {
    return flashjit_tensor{&memory.at(i), FLASHJIT_FP32, 4, {1, 1, 1, 8}, {8, 8, 8, 1}};
  };
  const flashjit_tensor lse{&memory[5], FLASHJIT_FP32, 3, {1, 1, 1}, {1, 1, 1}};
  const flashjit_input bias{"bias_for_each_of_the_keys", {&memory[0], FLASHJIT_FP32, 1, {1}, {1}}};
  const flashjit_input dbias{bias.name, {&memory[6], FLASHJIT_FP32, 1, {1}, {1}}};
  const flashjit_scalar reach{"keys_before_the_query", 3};
  const auto filled = [&](auto call) {
    call.struct_size = sizeof call;
    call.q = row(0);
    call.out = row(1);
    call.lse = lse;
    call.inputs = &bias;
    call.scalars = &reach;
    call.num_inputs = call.num_scalars = 1;
    return call;
  };
  auto forward = filled(flashjit_forward_arguments{});
  auto backward = filled(flashjit_backward_arguments{});
  auto decode = filled(flashjit_decode_arguments{});
  forward.k = forward.v = decode.cache.k = decode.cache.v = row(0);
  backward.k = backward.v = backward.dout = row(0);
  backward.dq = row(2);
  backward.dk = row(3);
  backward.dv = row(4);
  backward.dinputs = &dbias;
  backward.num_dinputs = 1;

  const auto allocations = [](const auto& call) {
    const int before = num_allocations;
    call();
    return num_allocations - before;
  };
  // The CPU back end has some of its own, for its threads' bookkeeping.
  const auto check = [&](const auto& given, auto measure, auto run, auto run_in_cpp) {
    const auto arguments = detail::c::to_arguments(&given);
    flashjit_status status = FLASHJIT_OK;
    std::size_t measured = 0;
    const int measuring = allocations([&] { status = measure(plan, &given, &measured); });
    CHECK(status == FLASHJIT_OK);
    const int in_c =
        allocations([&] { status = run(plan, &given, workspace.data(), bytes, nullptr); });
    CHECK(status == FLASHJIT_OK);
    const int in_cpp =
        allocations([&] { (plan->plan.*run_in_cpp)(arguments, workspace, nullptr); });
    CHECK(measuring == 0);
    CHECK(in_c == in_cpp);
  };
  check(forward, flashjit_forward_workspace_bytes, flashjit_forward, &Plan::forward);
  check(backward, flashjit_backward_workspace_bytes, flashjit_backward, &Plan::backward);
  check(decode, flashjit_decode_workspace_bytes, flashjit_decode, &Plan::decode);
  flashjit_plan_destroy(plan);
  flashjit_engine_destroy(engine);
}

}  // namespace
}  // namespace flashjit::test
