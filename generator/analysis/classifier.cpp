#include <algorithm>
#include <array>

#include "generator/analysis/interpreter.hpp"
#include "generator/analysis/verdict.hpp"

namespace flashjit::detail {
namespace {

std::array<Expr, 6> sides_of(const Band& band) {
  return {band.q_min, band.q_max, band.kv_min, band.kv_max, band.diagonal_min, band.diagonal_max};
}

/// From the values of "maybe visible" and "all visible".
Verdict verdict_of(std::span<const Value> values) {
  if (values[0].integer == 0) return Verdict::empty;
  return values[1].integer != 0 ? Verdict::full : Verdict::partial;
}

}  // namespace

Verdict BandLimits::classify(const Box& box) const {
  const Box inside{std::max(box.q_first, q_min), std::min(box.q_last, q_max),
                   std::max(box.kv_first, kv_min), std::min(box.kv_last, kv_max)};
  const int lowest = inside.kv_first - inside.q_last;
  const int highest = inside.kv_last - inside.q_first;
  if (inside.q_first > inside.q_last || inside.kv_first > inside.kv_last ||
      std::max(lowest, diagonal_min) > std::min(highest, diagonal_max)) {
    return Verdict::empty;
  }
  const bool whole = inside == box && diagonal_min <= lowest && highest <= diagonal_max;
  return whole ? Verdict::full : Verdict::partial;
}

TileClassifier::TileClassifier(const Analysis& analysis)
    : band_(analysis, sides_of(analysis.tiles.band)),
      verdict_(analysis, std::array{analysis.tiles.maybe_visible, analysis.tiles.all_visible}),
      bounds_(analysis.tiles.summaries.size()) {
  for (const Summary& summary : analysis.tiles.summaries) {
    summarisers_.push_back({summary, Interpreter(analysis, {&summary.value, 1}), {}});
  }
}

void TileClassifier::start(const HostBindings& bindings, const Sequence& sequence) {
  environment_ = {.bindings = &bindings, .sequence = sequence};
  const std::span<const Value> sides = band_.run(environment_);
  const auto side = [&](std::size_t i) { return static_cast<int>(sides[i].integer); };
  limits_ = {side(0), side(1), side(2), side(3), side(4), side(5)};
  for (Summariser& summariser : summarisers_) summariser.known.clear();
}

ValueBounds TileClassifier::summarise(Summariser& summariser, const Box& box) const {
  const Summary& summary = summariser.summary;
  const auto compute = [&] {
    Environment at = environment_;
    at.q = box.q_first;
    at.kv = box.kv_first;
    ValueBounds bounds = ValueBounds::of(summariser.interpreter.run(at)[0]);
    for (; at.q <= (along_q(summary.axis) ? box.q_last : box.q_first); ++at.q) {
      for (at.kv = box.kv_first; at.kv <= (along_kv(summary.axis) ? box.kv_last : box.kv_first);
           ++at.kv) {
        bounds.include(summariser.interpreter.run(at)[0]);
      }
    }
    return bounds;
  };
  if (along_both(summary.axis)) return compute();
  const std::pair span = along_q(summary.axis) ? std::pair{box.q_first, box.q_last}
                                               : std::pair{box.kv_first, box.kv_last};
  const auto found = summariser.known.find(span);
  return found != summariser.known.end() ? found->second : summariser.known[span] = compute();
}

Verdict TileClassifier::classify(const Box& box) {
  const Verdict by_band = limits_.classify(box);
  if (by_band == Verdict::empty) return by_band;
  for (std::size_t i = 0; i < bounds_.size(); ++i) bounds_[i] = summarise(summarisers_[i], box);
  environment_.box = box;
  environment_.summaries = bounds_;
  return std::min(by_band, verdict_of(verdict_.run(environment_)));
}

ConservativeClassifier::ConservativeClassifier(const Analysis& analysis,
                                               const HostBindings* scalars)
    : verdict_(analysis, conservative_verdicts(analysis.variant.mask(), scalars != nullptr)) {
  if (scalars != nullptr) std::ranges::copy(scalars->scalars, std::begin(bindings_.scalars));
}

Verdict ConservativeClassifier::classify(const Sequence& sequence, const Box& box) {
  return verdict_of(verdict_.run({.bindings = &bindings_, .sequence = sequence, .box = box}));
}

}  // namespace flashjit::detail
