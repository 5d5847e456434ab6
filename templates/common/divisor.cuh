// Division by a number that is known at launch. The host includes this file too.
#pragma once

#include "common/problem.cuh"

namespace fj {

// A GPU divides in some 25 dependent instructions, which would delay every block's start. With the
// host's help it takes two. Exact for numbers below 2^31.
class Divisor {
 public:
  Divisor() = default;
  explicit constexpr Divisor(int value) : value_(value) {
    while (i64{1} << (shift_ - kBits) < value) ++shift_;
    if (value > 0) factor_ = static_cast<u32>(((u64{1} << shift_) - 1) / value + 1);
  }

  [[nodiscard]] constexpr int value() const { return value_; }
  [[nodiscard]] constexpr u32 quotient(u32 number) const {
    return static_cast<u32>(u64{number} * factor_ >> shift_);
  }
  [[nodiscard]] constexpr u32 remainder(u32 number) const {
    return number - quotient(number) * value_;
  }

 private:
  static constexpr u32 kBits = 31;

  int value_ = 0;
  u32 factor_ = 0;
  u32 shift_ = kBits;
};

}  // namespace fj
