#include <string>

#include <doctest/doctest.h>

#include "generator/analysis/ranges.hpp"
#include "tests/analysis/brute_force.hpp"

namespace flashjit::testing {
namespace {

using namespace detail;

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
