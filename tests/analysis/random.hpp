#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

#include "generator/analysis/interpreter.hpp"
#include "tests/support/random.hpp"

/// Seeded random expressions, and data for them that includes every awkward value.
namespace flashjit::testing {

using test::Random;

/// Uses every operation. Half of its comparisons are of the kind that bands are made of.
Expr random_mask(unsigned seed);

/// One call's worth of values for the inputs and scalars of a variant.
class RandomCall {
 public:
  /// A `hostile` call has the ends of the integer types, infinities and NaN among its values.
  RandomCall(const detail::Analysis& analysis, Random& random, bool hostile);
  RandomCall(const RandomCall&) = delete;
  RandomCall& operator=(const RandomCall&) = delete;

  detail::HostBindings bindings{};
  detail::Sequence sequence;

 private:
  std::vector<std::vector<std::uint64_t>> memory_;
};

/// Mostly near the origin, where the masks change; sometimes at the greatest positions.
detail::Box random_box(Random& random);

}  // namespace flashjit::testing
