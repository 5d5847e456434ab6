// The kernels' division by a number known at launch, which is plain C++.
#include "templates/common/divisor.cuh"

#include <cstdint>
#include <limits>
#include <vector>

#include <doctest/doctest.h>

namespace {

TEST_CASE("a divisor is exact where its rounding is most strained") {
  constexpr std::int64_t kLargest = std::numeric_limits<int>::max();
  std::vector<std::int64_t> values{kLargest};
  for (int value = 1; value <= 2000; ++value) values.push_back(value);
  for (std::int64_t power = 2048; power < kLargest; power *= 2)
    values.insert(values.end(), {power - 1, power, power + 1, power / 3 * 2});

  for (const std::int64_t value : values) {
    const fj::Divisor divisor(static_cast<int>(value));
    const std::int64_t last_multiple = kLargest / value * value;
    for (const std::int64_t number :
         {std::int64_t{0}, value - 1, value, last_multiple - 1, last_multiple, kLargest}) {
      CAPTURE(value);
      CAPTURE(number);
      REQUIRE(divisor.quotient(static_cast<fj::u32>(number)) == number / value);
      REQUIRE(divisor.remainder(static_cast<fj::u32>(number)) == number % value);
    }
  }
}

}  // namespace
