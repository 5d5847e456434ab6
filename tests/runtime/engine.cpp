#include <array>
#include <cmath>

#include <doctest/doctest.h>

#include "flashjit/flashjit.hpp"
#include "flashjit/inspect.hpp"
#include "runtime/api/plan_state.hpp"

namespace flashjit::test {
namespace {

#define REFUSED(message, ...) \
  CHECK_THROWS_WITH_AS((void)(__VA_ARGS__), doctest::Contains(message), InvalidArgument)

Engine cpu_engine() { return Engine({.device = DeviceKind::cpu}); }

TEST_CASE("wrong options of an engine are refused") {
  REFUSED("cpu_threads is -1", Engine({.cpu_threads = -1}));
  REFUSED("device_index is -1", Engine({.device_index = -1}));
  REFUSED("device_index is 1, but the device is the CPU",
          Engine({.device = DeviceKind::cpu, .device_index = 1}));
}

TEST_CASE("a wrong shape or wrong options are refused before anything is compiled") {
  const Engine engine = cpu_engine();
  const auto plan = [&](const Shape& shape, const PlanOptions& options = {}) {
    return engine.plan(Variant().score(dsl::score + Input("bias", fp32)(dsl::kv)), shape, options);
  };
  REFUSED("Shape::batch is -1; expected from 0", plan({.batch = -1}));
  REFUSED("Shape::heads is 0; expected from 1 to 65536", plan({.heads = 0}));
  REFUSED("Shape::kv_heads is 3; expected a divisor of the 8", plan({.heads = 8, .kv_heads = 3}));
  REFUSED("Shape::seq_k is 268435457", plan({.seq_k = (1 << 28) + 1}));
  REFUSED("asks for no pass", plan({}, {.forward = false}));
  REFUSED("backward_form is set", plan({}, {.backward_form = BackwardForm::split}));
  REFUSED("sm_margin is -1", plan({}, {.sm_margin = -1}));
  REFUSED("expected PlanOptions::backward", plan({}, {.input_gradients = {{"bias"}}}));
  REFUSED("'bias' twice", plan({}, {.backward = true, .input_gradients = {{"bias"}, {"bias"}}}));
  REFUSED("max_elements -1", plan({}, {.backward = true, .input_gradients = {{"bias", -1}}}));
  CHECK(engine.cache_statistics().compiled == 0);
  REFUSED("Shape::heads is 0", emit(Variant(), {.heads = 0}, {}, "sm_90a"));
  REFUSED("asks for no pass", emit(Variant(), {}, {.forward = false}, "sm_90a"));
}

TEST_CASE("a workspace must be large enough and aligned") {
  alignas(256) std::array<std::byte, 512> memory{};
  const auto check = detail::check_workspace;
  CHECK_NOTHROW(check({}, 0));
  CHECK_NOTHROW(check({memory.data(), 512}, 512));
  REFUSED("the workspace has 511 bytes; expected at least 512", check({memory.data(), 511}, 512));
  REFUSED("the workspace has null data", check({nullptr, 512}, 512));
  REFUSED("an alignment of 256 bytes", check({&memory[128], 384}, 100));
}

TEST_CASE("a buffer copies within its bounds, and outlives its engine") {
  const Buffer buffer = cpu_engine().allocate(8);
  std::array<char, 4> text{};
  buffer.upload("abcdefgh", 8);
  buffer.upload("XY", 2, 5);
  buffer.download(text.data(), 4, 4);
  CHECK(text == std::array{'e', 'X', 'Y', 'h'});
  REFUSED("4 bytes from offset 5 do not lie within the buffer's 8", buffer.upload("abcd", 4, 5));
  REFUSED("do not lie within", buffer.download(text.data(), 4, SIZE_MAX));
  REFUSED("do not lie within", Buffer().upload("a", 1));
  REFUSED("the host address is null", buffer.download(nullptr, 1));
}

TEST_CASE("a plan outlives its engine, and takes calls with no keys or no queries") {
  const Plan plan = cpu_engine().plan(Variant().dtype(fp32).head_dim(8), {.seq_q = 4});
  const Buffer workspace = cpu_engine().allocate(plan.workspace_bytes());
  std::array<float, 8> q{};
  std::array<float, 8> out{1, 1, 1, 1, 1, 1, 1, 1};
  float lse = 1;
  const Tensor row(q.data(), fp32, {1, 1, 1, 8});
  const Tensor none(nullptr, fp32, {1, 0, 1, 8});
  const ForwardArguments no_keys{.q = row,
                                 .k = none,
                                 .v = none,
                                 .out = {out.data(), fp32, {1, 1, 1, 8}},
                                 .lse = {&lse, fp32, {1, 1, 1}}};
  CHECK(plan.workspace_bytes(no_keys) <= plan.workspace_bytes());
  plan.forward(no_keys, workspace);
  CHECK(out == std::array<float, 8>{});
  CHECK(lse == -INFINITY);
  CHECK_NOTHROW(plan.forward({.q = none, .k = row, .v = row, .out = none}, {}));
}

}  // namespace
}  // namespace flashjit::test
