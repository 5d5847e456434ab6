// A new row in the table of operations fails here until it has a value, a derivative and a
// reference. cases.cpp does the same for the emitter, and tests/cpu for the CPU back end.
#include <algorithm>
#include <array>
#include <iterator>

#include <doctest/doctest.h>

#include "flashjit/dsl.hpp"
#include "runtime/reference/evaluator.hpp"
#include "tests/analysis/cases.hpp"

namespace flashjit::testing {
namespace {

using detail::reference::Evaluator;
using doctest::Approx;

/// As the reference has them, for key 3 of query 11.
struct Sample {
  Sample(const Expr& expr, double score) {
    Evaluator evaluator(dsl::to_float(expr), {}, {}, false);
    value = evaluator.evaluate({.q = 11}, std::array<std::int64_t, 1>{3}, {&score, 1}).reals[0];
    slope = evaluator.derivative(evaluator.score())[0];
  }

  double value, slope;
};

void check_values(const std::vector<Expr>& computed, const std::vector<Expr>& folded) {
  REQUIRE(computed.size() == folded.size());
  for (std::size_t i = 0; i < computed.size(); ++i) {
    CAPTURE(computed[i].str());
    REQUIRE(detail::node_of(folded[i]).op == detail::Op::constant);
    CHECK(Sample(folded[i], 0).value == Approx(Sample(computed[i], 0.625).value));
  }
}

TEST_CASE("every operation has the reference's value") {
  check_values(every_operation_on(dsl::q, dsl::kv), every_operation_on(11, 3));
  check_values(every_operation_on(dsl::score, dsl::kv / 8), every_operation_on(0.625, 0.375));
  check_values(every_operation_on(dsl::to_double(dsl::score), dsl::kv / 8),
               every_operation_on(dsl::to_double(0.625), 0.375));
}

TEST_CASE("every operation has the reference's derivative") {
  const Expr other = 0.75 - dsl::score * dsl::score;
  std::vector<Expr> results = every_operation_on(dsl::score, other);
  std::ranges::move(every_operation_on(dsl::to_double(dsl::score), other),
                    std::back_inserter(results));
  for (const Expr& result : results) {
    CAPTURE(result.str());
    const Variant variant = Variant{}.score(dsl::score + result);
    const Expr derived = detail::analyse(variant, true, {}).derivative.value().by_score;
    for (const double score : {0.3, 0.7}) {
      CHECK(Sample(derived, score).value == Approx(1 + Sample(result, score).slope));
    }
  }
}

}  // namespace
}  // namespace flashjit::testing
