#include "runtime/tuning/trial.hpp"

#include <algorithm>
#include <cmath>

#include "flashjit/check.hpp"
#include "runtime/arguments/views.hpp"
#include "runtime/backend/device.hpp"
#include "runtime/backend/streams.hpp"
#include "support/fail.hpp"

namespace flashjit::detail {
namespace {

constexpr std::int64_t kWindows = 64;
constexpr std::int64_t kWindowElements = 16384;
constexpr std::size_t kRunElements = 256;

double square(double x) { return std::isfinite(x) ? x * x : 0; }

void run(const Plan& plan, const ForwardArguments& call, Workspace room) {
  plan.forward(call, room);
}
void run(const Plan& plan, const BackwardArguments& call, Workspace room) {
  plan.backward(call, room);
}
void run(const Plan& plan, const DecodeArguments& call, Workspace room) { plan.decode(call, room); }

}  // namespace

bool alike(std::span<const double> expected, std::span<const double> actual, double tolerance) {
  // Where terms cancel, as in the first row of a causal dq, a result is rounding noise alone.
  double typical = 1e-12;
  for (const double x : expected) typical += square(x) / static_cast<double>(expected.size());
  for (std::size_t start = 0; start < expected.size(); start += kRunElements) {
    double error = 0;
    double size = 0;
    for (std::size_t i = start; i < std::min(start + kRunElements, expected.size()); ++i) {
      if (actual[i] != expected[i]) error += (actual[i] - expected[i]) * (actual[i] - expected[i]);
      size += square(expected[i]) + typical;
    }
    if (!(error <= tolerance * tolerance * size)) return false;
  }
  return true;
}

Trial::Trial(const Engine& engine, const Variant& variant, const TunedCall& call)
    : engine_(engine), call_(call) {
  // Other tiles round the weights otherwise: to 8 bits of mantissa at worst, or with fp8 to 3.
  const double tolerance = size_of(variant.value_dtype()) == 1 ? 0.15 : 0.02;
  const auto add_outputs = [&](const auto& arguments) {
    add_result("out", arguments.out, tolerance);
    add_result("lse", arguments.lse, tolerance / 16);
  };
  if (const auto* forward = std::get_if<ForwardArguments>(&call)) {
    if (forward->previous.out.given()) fail("tune repeats its call; expected no `previous` result");
    add_outputs(*forward);
  } else if (const auto* backward = std::get_if<BackwardArguments>(&call)) {
    const Accumulate& sums = backward->accumulate;
    if (sums.dq || sums.dkv || sums.inputs) fail("tune repeats its call; expected no `accumulate`");
    add_result("dq", backward->dq, tolerance);
    add_result("dk", backward->dk, tolerance);
    add_result("dv", backward->dv, tolerance);
    add_result("dsinks", backward->dsinks, tolerance);
    for (const InputBinding& input : backward->dinputs)
      add_result(input.name, input.tensor, tolerance);
  } else {
    add_outputs(std::get<DecodeArguments>(call));
  }
  if (results_.empty()) fail("tune's call has no results; expected one with work to time");
}

void Trial::add_result(std::string_view name, const Tensor& tensor, double tolerance) {
  if (!tensor.given() || tensor.num_elements() == 0) return;
  check_contiguous(name, tensor);
  results_.push_back({tensor, tolerance});
}

void Trial::make_room(const Plan& plan) {
  const std::size_t bytes =
      std::visit([&](const auto& call) { return plan.workspace_bytes(call); }, call_);
  if (bytes <= workspace_.bytes()) return;
  engine_.synchronize();
  workspace_ = {};
  workspace_ = engine_.allocate(bytes);
}

void Trial::launch(const Plan& plan) const {
  std::visit([&](const auto& call) { run(plan, call, workspace_); }, call_);
}

// Without the clearing, a kernel that wrote nothing would pass with its forerunner's results.
void Trial::run_afresh(const Plan& plan) {
  make_room(plan);
  const Gpu& gpu = device_of(engine_)->streams()->gpu();
  const Gpu::Scope scope(gpu);
  for (const Result& result : results_) {
    const Tensor& tensor = result.tensor;
    gpu.fill(tensor.data, 0, tensor.num_elements() * size_of(tensor.dtype), nullptr);
  }
  launch(plan);
  engine_.synchronize();
}

// Evenly spread windows that take in both ends, or all of a small tensor.
std::vector<double> Trial::sample(const Tensor& tensor) const {
  const std::int64_t total = tensor.num_elements();
  const bool whole = total <= kWindows * kWindowElements;
  const std::int64_t windows = whole ? 1 : kWindows;
  const std::int64_t length = whole ? total : kWindowElements;
  const std::size_t element = size_of(tensor.dtype);
  std::vector<char> bytes(windows * length * element);
  for (std::int64_t i = 0; i < windows; ++i) {
    const std::int64_t start = i * (total - length) / (kWindows - 1);
    device_of(engine_)->download(&bytes[i * length * element],
                                 static_cast<const char*>(tensor.data) + start * element,
                                 length * element);
  }
  return check::read({bytes.data(), tensor.dtype, {windows * length}});
}

void Trial::expect(const Plan& plan) {
  run_afresh(plan);
  for (Result& result : results_) {
    result.expected = sample(result.tensor);
    if (std::ranges::any_of(result.expected, [](double x) { return std::isnan(x); })) {
      fail("tune's call gives NaN, by which no candidate can be checked; expected finite data");
    }
  }
}

bool Trial::agrees(const Plan& plan) {
  run_afresh(plan);
  return std::ranges::all_of(results_, [&](const Result& result) {
    return alike(result.expected, sample(result.tensor), result.tolerance);
  });
}

double Trial::seconds(const Plan& plan, int repeats) {
  make_room(plan);
  // Queued first, so that the clock does not start on an idle GPU that waits for the host.
  if (repeats > 1) launch(plan);
  const auto work = [&] {
    for (int i = 0; i < repeats; ++i) launch(plan);
  };
  return engine_.time(work) / repeats;
}

}  // namespace flashjit::detail
