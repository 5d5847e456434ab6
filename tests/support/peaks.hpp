#pragma once

#include <cstdint>
#include <string>

#include "tests/support/decoding.hpp"
#include "tests/support/problem.hpp"

namespace flashjit::test {

/// What the scores of trained models have, and those of normal random data lack.
struct Peaks {
  enum class Kind : std::uint8_t {
    sink,       ///< each sequence's first key scores `amount` above the rest
    retrieved,  ///< for each query, one key up to its own does
    diagonal,   ///< each query's own key does
    large,      ///< the scores are `amount` times as large
    drift,      ///< they rise by `amount` from a sequence's first key to its last
  };
  Kind kind;
  double amount;
  unsigned seed = 1;  ///< of the retrieved keys

  [[nodiscard]] std::string str() const;
};

/// Changes the normal q and k of a problem that has its scale. A rotary embedding and fp8 descales
/// move the peaks' heights.
void impose(const Peaks& peaks, Problem& problem);
void impose(const Peaks& peaks, Decoding& decoding);

}  // namespace flashjit::test
