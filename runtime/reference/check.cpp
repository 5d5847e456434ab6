#include "flashjit/check.hpp"

#include <algorithm>
#include <cmath>

#include <fmt/ranges.h>

#include "runtime/reference/attention.hpp"
#include "runtime/reference/decoding.hpp"
#include "runtime/reference/elements.hpp"
#include "runtime/reference/noise.hpp"
#include "support/fail.hpp"

namespace flashjit::check {
namespace {

using detail::fail;
using namespace detail::reference;

constexpr double kAbsoluteAllowance = 1e-5;
// In standard deviations of the noise: what chance may give any element, and what none may have
// unless the errors of its terms all have one sign.
constexpr double kLeastDeviations = 5;
constexpr double kMostDeviations = 16;

double distance(double actual, double expected) {
  if (actual == expected) return 0;
  const double difference = std::abs(actual - expected);
  return std::isnan(difference) ? kInfinity : difference;
}

double change(double now, double before) {
  return now == before || (std::isnan(now) && std::isnan(before)) ? 0 : kInfinity;
}

// Where the plain implementation overflows it would allow anything. There it counts as having given
// the best value that the type holds.
double plain_error(const Array& plain, const Array& exact, DType dtype) {
  double largest = 0;
  for (std::size_t i = 0; i < exact.values.size(); ++i) {
    double error = distance(plain.values[i], exact.values[i]);
    if (error == kInfinity) error = distance(round_to(dtype, exact.values[i]), exact.values[i]);
    if (error != kInfinity) largest = std::max(largest, error);
  }
  return largest;
}

double plain_allowance(const std::string& name, double plain_error) {
  return (name.starts_with('d') ? 3 : 2) * plain_error;
}

/// The largest error of a value that is within `spread` of `exact`, before or after it is stored.
double reach(double exact, double spread, DType dtype) {
  double largest = spread;
  for (const double end : {exact - spread, exact + spread}) {
    const double error = std::abs(round_to(dtype, end) - exact);
    if (std::isfinite(error)) largest = std::max(largest, error);
  }
  return largest;
}

/// The plain implementation's largest error is one draw. Over few elements it may be nearly 0 by
/// chance, and it says nothing of an element that is easier than the worst. So each element's noise
/// bounds it from both sides.
std::vector<double> allowances(const Array& exact, Array variances, double plain, double worst_case,
                               DType dtype) {
  const double most = kMostDeviations + worst_case;
  std::vector<double> each = std::move(variances.values);
  for (std::size_t i = 0; i < each.size(); ++i) {
    const double deviation = std::sqrt(each[i]);
    double allowance = plain;
    if (std::isfinite(deviation)) {
      const double value = exact.values[i];
      if (most != kInfinity) allowance = std::min(allowance, reach(value, most * deviation, dtype));
      allowance = std::max(allowance, reach(value, kLeastDeviations * deviation, dtype));
    }
    each[i] = allowance + kAbsoluteAllowance;
  }
  return each;
}

std::vector<std::int64_t> place_of(std::int64_t element, const Tensor& tensor) {
  std::vector<std::int64_t> place(tensor.rank);
  for (int axis = tensor.rank - 1; axis >= 0; --axis) {
    place[axis] = element % tensor.shape[axis];
    element /= tensor.shape[axis];
  }
  return place;
}

void require_whole(const Placement& placement, bool in_parts) {
  if (in_parts || placement.q.start != 0 || placement.q.total || placement.kv.start != 0 ||
      placement.kv.total || placement.batch_offset != 0 || placement.head_offset != 0) {
    fail("the reference takes a whole problem, with no placement, partial result or accumulation");
  }
}

struct Result {
  std::vector<std::int64_t> shape;
  std::vector<double> values;
  double plain_error = 0;
  std::vector<bool> written{};       // for a cache: which elements the call changes
  std::vector<double> allowances{};  // for all other results
};
using Judged = std::map<std::string, Result>;

DType stored_type(const Problem& problem, const std::string& result) {
  for (const InputBinding& wanted : problem.arguments.dinputs) {
    const Tensor& gradient = wanted.tensor;
    const bool is_narrow = gradient.given() && size_of(gradient.dtype) == 2;
    if (is_narrow && result == gradient_name(wanted.name)) return gradient.dtype;
  }
  return is_row_statistic(result) ? fp32 : problem.variant.output_dtype();
}

Judged compute(const Problem& problem, int threads) {
  if (threads < 0) fail("threads is {}; expected 0 or more", threads);
  detail::ThreadPool pool(threads);
  const auto plain = plain_attention(problem, pool);
  const DType dtype = problem.variant.output_dtype();
  auto [values, variances] = exact_attention(problem, pool);
  Judged results;
  for (auto& [name, exact] : values) {
    Result& result = results[name];
    result.plain_error = plain_error(plain.at(name), exact, dtype);
    result.allowances =
        allowances(exact, std::move(variances.at(name)), plain_allowance(name, result.plain_error),
                   worst_case_factor(problem, name), stored_type(problem, name));
    result.shape = exact.shape;
    result.values = std::move(exact.values);
  }
  return results;
}

}  // namespace

struct Reference::Results : Judged {};

std::string Comparison::str() const {
  std::string text = fmt::format("{}: error {:.3g}, plain {:.3g}, allowed {:.3g}", tensor, error,
                                 plain_error, allowance);
  if (error > 0) text += fmt::format("; worst at {}: {:.7g} for {:.7g}", worst, actual, expected);
  return text;
}

Reference::Reference(const Variant& variant, const ForwardArguments& arguments, int threads) {
  require_whole(arguments.placement, arguments.partial || arguments.previous.out.given());
  const BackwardArguments call{.q = arguments.q,
                               .k = arguments.k,
                               .v = arguments.v,
                               .cu_seqlens_q = arguments.cu_seqlens_q,
                               .cu_seqlens_k = arguments.cu_seqlens_k,
                               .sinks = arguments.sinks,
                               .dropout_seed = arguments.dropout_seed,
                               .inputs = arguments.inputs,
                               .scalars = arguments.scalars,
                               .scale = arguments.scale,
                               .blocks = arguments.blocks};
  results_.reset(new Results{compute({variant, call, arguments.descales}, threads)});
}

Reference::Reference(const Variant& variant, const BackwardArguments& arguments, int threads) {
  const Accumulate& adds = arguments.accumulate;
  require_whole(arguments.placement, adds.dq || adds.dkv || adds.inputs);
  if (!arguments.dout.given()) fail("dout is missing; a backward call needs it");
  results_.reset(new Results{compute({variant, arguments, {}}, threads)});
}

Reference::Reference(const Variant& variant, const DecodeArguments& arguments, int threads) {
  Decoding decoding(variant, arguments);
  Judged results = compute(decoding.problem(), threads);
  if (arguments.q.rank == kGroupedRank) {
    results.at("out").shape = shape_of(arguments.q);
    results.at("out").shape.back() = variant.value_head_dim();
  }
  for (auto& [name, cache] : decoding.caches) {
    results[name] = {cache.array.shape, std::move(cache.array.values), cache.rounding_error,
                     std::move(cache.written)};
  }
  results_.reset(new Results{std::move(results)});
}

Tensor Reference::exact(const std::string& name) const {
  const auto found = results_->find(name);
  if (found == results_->end()) {
    std::vector<std::string> known;
    for (const auto& result : *results_) known.push_back(result.first);
    fail("the reference has no result '{}'; it has {}", name, fmt::join(known, ", "));
  }
  return {found->second.values.data(), DType::fp64, found->second.shape};
}

Comparison Reference::compare(const std::string& name, const Tensor& actual) const {
  const Tensor expected = exact(name);
  const Result& result = results_->at(name);
  if (actual.rank != expected.rank ||
      !std::equal(result.shape.begin(), result.shape.end(), actual.shape.begin())) {
    fail("{} must have the shape {}", name, result.shape);
  }
  const double of_cache = plain_allowance(name, result.plain_error) + kAbsoluteAllowance;
  Comparison comparison{.tensor = name, .plain_error = result.plain_error};
  const std::vector<double> values = read(actual);
  for (std::int64_t i = 0; i < std::ssize(values); ++i) {
    const bool kept = !result.written.empty() && !result.written[i];
    const double error = (kept ? change : distance)(values[i], result.values[i]);
    const double allowance = result.allowances.empty() ? of_cache : result.allowances[i];
    const double excess = error - allowance;
    if (comparison.passed() && excess <= 0) {
      comparison.allowance = std::max(comparison.allowance, allowance);
      if (error <= comparison.error) continue;
    } else {
      if (excess <= comparison.error - comparison.allowance) continue;
      comparison.allowance = allowance;
    }
    comparison.error = error;
    comparison.worst = place_of(i, expected);
    comparison.actual = values[i];
    comparison.expected = result.values[i];
  }
  return comparison;
}

}  // namespace flashjit::check
