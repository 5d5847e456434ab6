#include <array>
#include <string>

#include <doctest/doctest.h>

#include "generator/analysis/ranges.hpp"
#include "tests/analysis/random.hpp"

namespace flashjit::testing {
namespace {

using namespace detail;

/// Holds one mask's analysis against the mask itself, pair by pair.
class BruteForce {
 public:
  explicit BruteForce(const Analysis& analysis)
      : elements_(analysis, std::array{analysis.variant.mask(), analysis.tiles.residual}),
        classifier_(analysis),
        blind_(analysis) {}

  /// What is wrong, if anything.
  std::string check(const Analysis& analysis, const RandomCall& call, Random& random) {
    classifier_.start(call.bindings, call.sequence);
    ConservativeClassifier with_scalars(analysis, &call.bindings);
    const BandLimits& band = classifier_.band();
    for (const int limit :
         {band.q_min, band.q_max, band.kv_min, band.kv_max, band.diagonal_min, band.diagonal_max}) {
      if (limit < -Band::kUnbounded || limit > Band::kUnbounded) return "a limit is not clamped";
    }
    for (int i = 0; i < 12; ++i) {
      const Box box = random_box(random);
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
  std::optional<Verdict> true_verdict(const RandomCall& call, const Box& box) {
    const BandLimits& band = classifier_.band();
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

  Interpreter elements_;
  TileClassifier classifier_;
  ConservativeClassifier blind_;
};

TEST_CASE("the band and the verdicts of random masks agree with brute force") {
  int decidable = 0;
  int decided = 0;
  for (unsigned seed = 0; seed < 2000; ++seed) {
    const Analysis analysis = analyse(Variant{}.mask(random_mask(seed)), false, {});
    BruteForce brute_force(analysis);
    Random random(seed);
    for (const bool hostile : {false, true, true}) {
      const std::string fault =
          brute_force.check(analysis, RandomCall(analysis, random, hostile), random);
      REQUIRE_MESSAGE(fault.empty(), fault, ", seed ", seed, ": ", analysis.variant.mask().str());
    }
    decidable += brute_force.decidable;
    decided += brute_force.decided;
  }
  // Calling every tile partial would be sound too.
  CHECK(decided > decidable * 0.9);
}

TEST_CASE("every node of a random mask stays within its static range") {
  for (unsigned seed = 0; seed < 1000; ++seed) {
    const Expr mask = random_mask(seed);
    const Analysis analysis = analyse(Variant{}.mask(mask), false, {});
    const std::vector<Expr> nodes = topological_order({&mask, 1});
    Interpreter interpreter(analysis, nodes);
    Ranges ranges;
    Random random(seed);
    std::string outside;
    for (int round = 0; round < 8; ++round) {
      const RandomCall call(analysis, random, true);
      const Box box = random_box(random);
      const auto values = interpreter.run({&call.bindings, call.sequence, box.q_last, box.kv_last});
      for (std::size_t i = 0; i < nodes.size(); ++i) {
        const Range range = ranges(nodes[i]);
        if (values[i].integer < range.min || values[i].integer > range.max)
          outside = nodes[i].str();
      }
    }
    REQUIRE(outside == "");
  }
}

}  // namespace
}  // namespace flashjit::testing
