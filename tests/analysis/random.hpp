#pragma once

#include <cstddef>
#include <cstdint>
#include <initializer_list>
#include <random>
#include <vector>

#include "generator/analysis/interpreter.hpp"

/// Seeded random expressions, and data for them that includes every awkward value.
namespace flashjit::testing {

class Random {
 public:
  explicit Random(unsigned seed) : engine_(seed) {}

  /// Both ends are included.
  int between(int least, int greatest) {
    return least + static_cast<int>(engine_() % static_cast<unsigned>(greatest - least + 1));
  }
  bool one_in(int count) { return between(1, count) == 1; }
  template <class T>
  T pick(std::initializer_list<T> values) {
    return values.begin()[between(0, static_cast<int>(values.size()) - 1)];
  }

 private:
  std::mt19937 engine_;
};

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
