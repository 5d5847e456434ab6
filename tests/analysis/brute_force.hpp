#pragma once

#include <array>
#include <optional>
#include <string>

#include "tests/analysis/random.hpp"

namespace flashjit::testing {

/// Holds one mask's analysis against the mask itself, pair by pair.
class BruteForce {
 public:
  explicit BruteForce(const detail::Analysis& analysis)
      : elements_(analysis, std::array{analysis.variant.mask(), analysis.tiles.residual}),
        classifier_(analysis),
        blind_(analysis) {}

  /// What is wrong, if anything.
  std::string check(const detail::Analysis& analysis, const RandomCall& call, Random& random) {
    classifier_.start(call.bindings, call.sequence);
    detail::ConservativeClassifier with_scalars(analysis, &call.bindings);
    const detail::BandLimits& band = classifier_.band();
    for (const int limit :
         {band.q_min, band.q_max, band.kv_min, band.kv_max, band.diagonal_min, band.diagonal_max}) {
      if (limit < -detail::Band::kUnbounded || limit > detail::Band::kUnbounded)
        return "a limit is not clamped";
    }
    for (int i = 0; i < 12; ++i) {
      const detail::Box box = random_box(random);
      const std::optional<Verdict> truth = true_verdict(call, box);
      if (!truth) return "the band and the residual are not the mask";
      const auto holds = [&](Verdict claim) { return claim == Verdict::partial || claim == truth; };
      const Verdict verdict = classifier_.classify(box);
      if (!holds(verdict)) return "a verdict is wrong";
      if (!analysis.has_residual() && verdict != truth) return "a band's verdict is not exact";
      if (!holds(blind_.classify(call.sequence, box)) ||
          !holds(with_scalars.classify(call.sequence, box))) {
        return "a conservative verdict is wrong";
      }
      decidable += truth != Verdict::partial ? 1 : 0;
      decided += verdict != Verdict::partial ? 1 : 0;
    }
    return "";
  }

  int decidable = 0;
  int decided = 0;

 private:
  std::optional<Verdict> true_verdict(const RandomCall& call, const detail::Box& box) {
    const detail::BandLimits& band = classifier_.band();
    bool any = false;
    bool all = true;
    for (int q = box.q_first; q <= box.q_last; ++q) {
      for (int kv = box.kv_first; kv <= box.kv_last; ++kv) {
        const auto values = elements_.run({&call.bindings, call.sequence, q, kv});
        const bool visible = values[0].integer != 0;
        const bool inside = band.q_min <= q && q <= band.q_max && band.kv_min <= kv &&
                            kv <= band.kv_max && band.diagonal_min <= kv - q &&
                            kv - q <= band.diagonal_max;
        if (visible != (inside && values[1].integer != 0)) return std::nullopt;
        any = any || visible;
        all = all && visible;
      }
    }
    if (all) return Verdict::full;
    return any ? Verdict::partial : Verdict::empty;
  }

  detail::Interpreter elements_;
  detail::TileClassifier classifier_;
  detail::ConservativeClassifier blind_;
};

}  // namespace flashjit::testing
