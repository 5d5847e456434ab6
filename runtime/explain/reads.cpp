#include "runtime/explain/reads.hpp"

#include <algorithm>

#include "generator/analysis/cost.hpp"
#include "generator/analysis/parts.hpp"
#include "generator/expr/node.hpp"
#include "generator/expr/syntax.hpp"

namespace flashjit::detail {
namespace {

/// Empty if the kernel finds the load once for all the scores that share it.
std::string_view why_slow(const Expr& score, const Expr& load, Place place,
                          const KernelConfig& kernel) {
  if (kernel.kind == KernelKind::decode) return "decoding shares no reads between scores";
  if (kernel.packs_heads()) return "single queries' lists share no reads between scores";
  const ScoreParts parts = parts_of_score(score, kernel.algorithm.stages_tile);
  if (parts.is_bulky) return "the score function is so long that it runs as a loop";
  const auto is_load = [&](const Expr& term) { return same(term, load); };
  if (std::ranges::any_of(parts.values(), is_load) ||
      std::ranges::none_of(computed_terms(score, parts.values()), is_load)) {
    return "";
  }
  return place == Place::scattered ? "an index is no sum of a query's term and a key's"
                                   : "too many other values are kept in the same place";
}

std::string_view summation(Place place, bool exact) {
  switch (place) {
    case Place::uniform: return "summed in registers, and added once for each warp and head";
    case Place::query: return "summed over a warp's keys, and added once for each query";
    case Place::key: return "summed over a warp's queries, and added once for each key";
    case Place::diagonal: return "summed along a warp's diagonals, and added once for each";
    case Place::tile:
      return exact ? "stored if each score has its own element; else added in a loop, which is slow"
                   : "stored if each score has its own element; else added for each score";
    case Place::separable:
      return exact
                 ? "summed over a warp's keys if they share an element; else added in a loop, "
                   "which is slow"
                 : "summed over a warp's keys if they share an element; else added for each score";
    case Place::scattered: break;
  }
  return "added in a loop, once for each run of scores with one element, which is slow";
}

bool has_gradient(const Analysis& analysis, const Expr& load) {
  return analysis.derivative &&
         std::ranges::any_of(analysis.derivative->by_loads,
                             [&](const LoadDerivative& x) { return same(x.load, load); });
}

}  // namespace

std::vector<ReadExplanation> explain_reads(const Analysis& analysis,
                                           std::span<const KernelConfig> kernels) {
  const Expr score = analysis.variant.score();
  const Axes axes({&score, 1});
  std::vector<ReadExplanation> reads;
  for (const Expr& load : topological_order({&score, 1})) {
    if (node_of(load).op != Op::load) continue;
    const Place place = place_of(load, axes);
    ReadExplanation read{print_expression(load), std::string(name_of(place))};
    for (const KernelConfig& kernel : kernels) {
      const std::string_view reason = why_slow(score, load, place, kernel);
      if (!reason.empty()) read.slow.emplace(name_of(kernel.role()), reason);
      if (kernel.kind == KernelKind::backward && has_gradient(analysis, load)) {
        read.gradient =
            summation(kernel.gathers_keys() ? Place::scattered : place, kernel.exact_sums());
      }
    }
    reads.push_back(std::move(read));
  }
  return reads;
}

}  // namespace flashjit::detail
