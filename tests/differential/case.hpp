#pragma once

#include <cstdint>
#include <functional>
#include <string>
#include <vector>

#include "flashjit/check.hpp"
#include "tests/differential/subject.hpp"

namespace flashjit::test::differential {

enum class Kind : std::uint8_t { forward, backward, decoding, schedule };

/// One random shape of a subject.
struct Case {
  const Subject& subject;
  unsigned seed;
  int index;          ///< among the subject's cases; it takes turns through the kinds of case
  std::int64_t work;  ///< about the most multiplications in the forward pass
  /// Runs what uses the device, after all compiling.
  std::function<void(const std::function<void()>&)> on_device;

  // Filled in as the case is built, so that they are there if it throws.
  Kind kind = Kind::forward;
  std::string description{};
  bool peaked = false;

  /// Stray writes and the like are reported through doctest.
  std::vector<check::Comparison> run();
};

}  // namespace flashjit::test::differential
