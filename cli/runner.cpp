#include "runner.hpp"

#include <algorithm>
#include <array>
#include <cmath>
#include <numeric>

#include "flashjit/check.hpp"
#include "flashjit/dsl.hpp"
#include "operands.hpp"
#include "support/stopwatch.hpp"

namespace flashjit::cli {
namespace {

using detail::Stopwatch;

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

/// `call` for a variant that is only a mask, with every score 0.
template <class Arguments>
Arguments counting(Arguments call, const Variant& counter) {
  call.scale = 0;
  call.sinks = call.max_score = {};
  keep_only(call.inputs, counter.inputs());
  keep_only(call.scalars, counter.scalars());
  return call;
}

/// `counts` has the shape of the log-sum-exp.
double cache_bytes_of(const Problem& problem, const std::vector<double>& counts) {
  const Shape& shape = problem.shape;
  const Variant& variant = problem.variant;
  const bool packed = variant.layout() == Layout::thd;
  const std::vector<double> starts =
      packed ? check::read(problem.operands.at("cu_seqlens_q").view()) : std::vector<double>();
  std::map<std::pair<std::int64_t, std::int64_t>, double> most;  // by request and KV head
  for (std::int64_t i = 0; i < std::ssize(counts); ++i) {
    const std::int64_t line = i / shape.seq_q;
    const auto row = static_cast<double>(i % shape.seq_q);
    const std::int64_t request =
        packed ? std::ranges::upper_bound(starts, row) - starts.begin() : line / shape.heads;
    double& keys = most[{request, line % shape.heads / (shape.heads / shape.kv_heads)}];
    keys = std::max(keys, counts[i]);
  }
  const int width = variant.head_dim() + (variant.values_in_keys() ? 0 : variant.value_head_dim());
  double keys = 0;
  for (const auto& entry : most) keys += entry.second;
  return keys * width * static_cast<double>(size_of(variant.key_dtype()));
}

check::Reference reference_of(const Problem& problem, int threads) {
  const Views host{views_of(problem.operands), views_of(problem.inputs)};
  if (problem.options.decode) return {problem.variant, host.decode(problem), threads};
  if (problem.options.backward) return {problem.variant, host.backward(problem), threads};
  return {problem.variant, host.forward(problem), threads};
}

}  // namespace

TimedPlan timed_plan(const Engine& engine, const Problem& problem) {
  const CacheStatistics before = engine.cache_statistics();
  const Stopwatch watch;
  const Plan plan = engine.plan(problem.variant, problem.shape, problem.options);
  const double seconds = watch.seconds();
  const CacheStatistics after = engine.cache_statistics();
  return {plan,
          seconds,
          {after.compiled - before.compiled, after.from_disk - before.from_disk,
           after.from_memory - before.from_memory}};
}

Runner::Runner(const Engine& engine, const Problem& problem, const Plan& plan)
    : engine_(engine), problem_(problem), plan_(plan), results_(problem.results()) {
  Views views{place(problem.operands, operand_buffers_), place(problem.inputs, input_buffers_)};
  for (const auto& [name, tensor] : results_) {
    const Buffer& buffer = result_buffers_[name] = engine.allocate(tensor.bytes());
    views.results[name] = tensor.at(buffer.data());
  }
  if (problem.options.decode) {
    decode_ = views.decode(problem);
    plan.check_cache(decode_);
    workspace_ = engine.allocate(plan.workspace_bytes(decode_));
    return;
  }
  forward_ = views.forward(problem);
  backward_ = views.backward(problem);
  const std::size_t for_backward = problem.options.backward ? plan.workspace_bytes(backward_) : 0;
  workspace_ = engine.allocate(std::max(plan.workspace_bytes(forward_), for_backward));
}

void Runner::forward() const {
  if (problem_.options.decode) return plan_.decode(decode_, workspace_);
  plan_.forward(forward_, workspace_);
}

std::map<std::string, Tensor> Runner::place(const Tensors& tensors,
                                            std::map<std::string, Buffer>& buffers) {
  std::map<std::string, Tensor> views;
  for (const auto& [name, tensor] : tensors) {
    const Buffer& buffer = buffers[name] = engine_.allocate(tensor.data.size());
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
  for (const std::string& name : problem_.appended()) {
    const HostTensor& cache = problem_.operands.at(name);
    tensors[name] = downloaded({cache.dtype, cache.shape}, operand_buffers_.at(name));
  }
  return tensors;
}

// With every score 0, a row's log-sum-exp is the log of the number of keys that it sees. So the
// device counts, under any mask, in the time of one forward pass.
std::optional<Work> Runner::count_work() const {
  const Variant counter =
      problem_.variant.score(dsl::score).sinks(false).dropout(0).max_score(false);
  const bool decode = problem_.options.decode;
  std::optional<Plan> plan;
  try {
    plan = engine_.plan(counter, problem_.shape, {.forward = !decode, .decode = decode});
  } catch (const PlatformError&) {
    return std::nullopt;
  }
  Buffer workspace;
  if (decode) {
    const DecodeArguments call = counting(decode_, counter);
    plan->decode(call, workspace = engine_.allocate(plan->workspace_bytes(call)));
  } else {
    ForwardArguments call = counting(forward_, counter);
    call.dropout_seed = {};
    plan->forward(call, workspace = engine_.allocate(plan->workspace_bytes(call)));
  }
  engine_.synchronize();

  const HostTensor lse = downloaded(results_.at("lse"), result_buffers_.at("lse"));
  std::vector<double> counts = check::read(lse.view());
  for (double& count : counts) count = std::round(std::exp(count));
  const double pairs = std::reduce(counts.begin(), counts.end());
  if (!std::isfinite(pairs)) return std::nullopt;
  return Work{pairs, decode ? cache_bytes_of(problem_, counts) : 0};
}

std::vector<check::Comparison> compare(const Problem& problem, const Tensors& results,
                                       int threads) {
  const check::Reference reference = reference_of(problem, threads);
  std::vector<check::Comparison> comparisons;
  const auto add = [&](const std::string& name, const std::string& in_reference) {
    comparisons.push_back(reference.compare(in_reference, results.at(name).view()));
    comparisons.back().tensor = name;
  };
  for (const char* name : {"out", "lse"}) add(name, name);
  if (problem.variant.max_score()) add("max_score", "max_score");
  for (const std::string& name : problem.appended()) add(name, name);
  if (!problem.options.backward) return comparisons;
  for (const std::string& name : tensor_names(problem.variant)) add("d" + name, "d" + name);
  if (problem.variant.sinks()) add("dsinks", "dsinks");
  for (const InputGradient& input : problem.options.input_gradients) {
    add("d" + input.name, "d[" + input.name + "]");
  }
  return comparisons;
}

double device_seconds(const Engine& engine, const std::function<void()>& launch, double budget) {
  const Stopwatch watch;
  const double first = engine.time(launch);
  if (watch.seconds() > budget) return first;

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
    const Stopwatch watch;
    for (int i = 0; i < kLaunches; ++i) launch();
    trial = watch.seconds();
  }
  engine.synchronize();
  std::ranges::sort(trials);
  return trials[trials.size() / 2] / kLaunches;
}

}  // namespace flashjit::cli
