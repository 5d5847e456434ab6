#include "runner.hpp"

#include <algorithm>
#include <array>
#include <chrono>
#include <cmath>

#include "flashjit/check.hpp"
#include "flashjit/dsl.hpp"

namespace flashjit::cli {
namespace {

using Clock = std::chrono::steady_clock;

double seconds_since(Clock::time_point start) {
  return std::chrono::duration<double>(Clock::now() - start).count();
}

HostTensor downloaded(HostTensor tensor, const Buffer& buffer) {
  tensor.allocate();
  buffer.download(tensor.data.data(), tensor.data.size());
  return tensor;
}

template <class Binding, class Declared>
void keep_only(std::vector<Binding>& bindings, const std::vector<Declared>& used) {
  std::erase_if(bindings, [&](const Binding& binding) {
    return std::ranges::count(used, binding.name, &Declared::name) == 0;
  });
}

}  // namespace

TimedPlan timed_plan(const Engine& engine, const Problem& problem) {
  const CacheStatistics before = engine.cache_statistics();
  const Clock::time_point start = Clock::now();
  const Plan plan = engine.plan(problem.variant, problem.shape, problem.options);
  const double seconds = seconds_since(start);
  const CacheStatistics after = engine.cache_statistics();
  return {plan,
          seconds,
          {after.compiled - before.compiled, after.from_disk - before.from_disk,
           after.from_memory - before.from_memory}};
}

Runner::Runner(const Engine& engine, const Problem& problem, const Plan& plan)
    : engine_(engine), problem_(problem), plan_(plan), results_(problem.results()) {
  Views views{place(problem.operands), place(problem.inputs)};
  for (const auto& [name, tensor] : results_) {
    const Buffer& buffer = result_buffers_[name] = engine.allocate(tensor.bytes());
    views.results[name] = tensor.at(buffer.data());
  }
  forward_ = views.forward(problem);
  backward_ = views.backward(problem);
  const std::size_t for_backward = problem.options.backward ? plan.workspace_bytes(backward_) : 0;
  workspace_ = engine.allocate(std::max(plan.workspace_bytes(forward_), for_backward));
}

std::map<std::string, Tensor> Runner::place(const Tensors& tensors) {
  std::map<std::string, Tensor> views;
  for (const auto& [name, tensor] : tensors) {
    const Buffer& buffer = buffers_.emplace_back(engine_.allocate(tensor.data.size()));
    buffer.upload(tensor.data.data(), tensor.data.size());
    views[name] = tensor.at(buffer.data());
  }
  return views;
}

Tensors Runner::download() const {
  Tensors tensors;
  for (const auto& [name, tensor] : results_) {
    tensors[name] = downloaded(tensor, result_buffers_.at(name));
  }
  return tensors;
}

// With every score 0, a row's log-sum-exp is the log of the number of keys that it sees. So the
// device counts, under any mask, in the time of one forward pass.
std::optional<double> Runner::count_visible_pairs() const {
  const Variant counter = problem_.variant.score(dsl::score).sinks(false).dropout(0);
  ForwardArguments call = forward_;
  call.scale = 0;
  call.sinks = call.dropout_seed = {};
  keep_only(call.inputs, counter.inputs());
  keep_only(call.scalars, counter.scalars());
  std::optional<Plan> plan;
  try {
    plan = engine_.plan(counter, problem_.shape);
  } catch (const PlatformError&) {
    return std::nullopt;
  }
  const Buffer workspace = engine_.allocate(plan->workspace_bytes(call));
  plan->forward(call, workspace);
  engine_.synchronize();

  const HostTensor lse = downloaded(results_.at("lse"), result_buffers_.at("lse"));
  double pairs = 0;
  for (const double log_count : check::read(lse.view())) pairs += std::round(std::exp(log_count));
  return std::isfinite(pairs) ? std::optional(pairs) : std::nullopt;
}

double device_seconds(const Engine& engine, const std::function<void()>& launch, double budget) {
  const Clock::time_point start = Clock::now();
  const double first = engine.time(launch);
  if (seconds_since(start) > budget) return first;

  std::array<double, 5> trials{};
  const double once = std::max(engine.time(launch), 1e-6);
  const int repeats = static_cast<int>(std::clamp(budget / once / trials.size(), 1.0, 1e4));
  for (double& trial : trials) {
    trial = engine.time([&] {
      for (int i = 0; i < repeats; ++i) launch();
    });
  }
  std::ranges::sort(trials);
  return trials[trials.size() / 2] / repeats;
}

double host_seconds(const Engine& engine, const std::function<void()>& launch) {
  constexpr int kLaunches = 16;  // too few to fill the driver's queue, which would make them wait
  std::array<double, 5> trials{};
  for (double& trial : trials) {
    engine.synchronize();
    const Clock::time_point start = Clock::now();
    for (int i = 0; i < kLaunches; ++i) launch();
    trial = seconds_since(start);
  }
  engine.synchronize();
  std::ranges::sort(trials);
  return trials[trials.size() / 2] / kLaunches;
}

}  // namespace flashjit::cli
