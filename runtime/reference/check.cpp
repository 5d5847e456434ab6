#include "flashjit/check.hpp"

#include <algorithm>
#include <cmath>

#include <fmt/ranges.h>

#include "runtime/reference/attention.hpp"
#include "runtime/reference/decoding.hpp"
#include "runtime/reference/elements.hpp"
#include "support/fail.hpp"

namespace flashjit::check {
namespace {

using detail::fail;
using namespace detail::reference;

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

}  // namespace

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
                               .scale = arguments.scale};
  compute({variant, call, arguments.descales}, threads);
}

Reference::Reference(const Variant& variant, const BackwardArguments& arguments, int threads) {
  const Accumulate& adds = arguments.accumulate;
  require_whole(arguments.placement, adds.dq || adds.dkv || adds.inputs);
  if (!arguments.dout.given()) fail("dout is missing; a backward call needs it");
  compute({variant, arguments, {}}, threads);
}

Reference::Reference(const Variant& variant, const DecodeArguments& arguments, int threads) {
  Decoding decoding(variant, arguments);
  compute(decoding.problem(), threads);
  if (arguments.q.rank == kGroupedRank) {
    results_.at("out").shape = shape_of(arguments.q);
    results_.at("out").shape.back() = variant.value_head_dim();
  }
  for (auto& [name, cache] : decoding.caches) {
    results_[name] = {cache.array.shape, std::move(cache.array.values), cache.rounding_error,
                      std::move(cache.written)};
  }
}

void Reference::compute(const Problem& problem, int threads) {
  if (threads < 0) fail("threads is {}; expected 0 or more", threads);
  detail::ThreadPool pool(threads);
  const Results plain = plain_attention(problem, pool);
  for (auto& [name, exact] : exact_attention(problem, pool)) {
    const double error = plain_error(plain.at(name), exact, problem.variant.output_dtype());
    results_[name] = {exact.shape, std::move(exact.values), error};
  }
}

Tensor Reference::exact(const std::string& name) const {
  const auto found = results_.find(name);
  if (found == results_.end()) {
    std::vector<std::string> known;
    for (const auto& result : results_) known.push_back(result.first);
    fail("the reference has no result '{}'; it has {}", name, fmt::join(known, ", "));
  }
  return {found->second.values.data(), DType::fp64, found->second.shape};
}

Comparison Reference::compare(const std::string& name, const Tensor& actual) const {
  const Tensor expected = exact(name);
  const Result& result = results_.at(name);
  if (actual.rank != expected.rank ||
      !std::equal(result.shape.begin(), result.shape.end(), actual.shape.begin())) {
    fail("{} must have the shape {}", name, result.shape);
  }
  const double factor = name.starts_with('d') ? 3 : 2;
  Comparison comparison{.tensor = name,
                        .plain_error = result.plain_error,
                        .allowance = factor * result.plain_error + 1e-5};
  const std::vector<double> values = read(actual);
  for (std::int64_t i = 0; i < std::ssize(values); ++i) {
    const bool kept = !result.written.empty() && !result.written[i];
    const double error = (kept ? change : distance)(values[i], result.values[i]);
    if (error <= comparison.error) continue;
    comparison.error = error;
    comparison.worst = place_of(i, expected);
    comparison.actual = values[i];
    comparison.expected = result.values[i];
  }
  return comparison;
}

}  // namespace flashjit::check
