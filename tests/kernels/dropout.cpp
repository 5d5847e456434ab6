// The statistics of dropout's generator, which is plain C++.
#include "templates/common/dropout.cuh"

#include <array>
#include <bitset>
#include <cmath>
#include <cstddef>
#include <vector>

#include <doctest/doctest.h>

namespace {

constexpr int kSide = 1024;
constexpr std::array kRates{0.01, 0.1, 0.25, 0.5, 0.9};
using Row = std::bitset<kSide>;
using Plane = std::vector<Row>;

struct Key {
  fj::u64 seed = 1, offset = 0;
  int batch = 0, head = 0;
};

/// Which weights are dropped.
Plane draw(double rate, Key key = {}, bool transposed = false) {
  const std::array words{key.seed, key.offset};
  const fj::Dropout dropout{words.data(), static_cast<fj::u32>(rate * 0x1p32), 1};
  fj::DropoutPattern pattern{};
  pattern.seed(dropout, key.batch, key.head);
  Plane plane(kSide);
  for (int q = 0; q < kSide; ++q) {
    for (int kv = 0; kv < kSide; ++kv) {
      plane[transposed ? kv : q][transposed ? q : kv] =
          pattern.of_query(q) * pattern.of_key(kv) < dropout.threshold;
    }
  }
  return plane;
}

/// By Chernoff's bound, a binomial count is further out than this with a chance below e^-25 on
/// each side. So all of this file's million or so counts pass with a chance above 0.9999.
bool is_binomial(std::size_t count, std::size_t trials, double chance) {
  const auto n = static_cast<double>(trials);
  const double share = static_cast<double>(count) / n;
  const auto term = [](double x, double p) { return x == 0 ? 0 : x * std::log(x / p); };
  return n * (term(share, chance) + term(1 - share, 1 - chance)) < 25;
}

/// The first `step` of every 2 `step` places: pairs that are so far apart then share no weight.
bool leads(int place, int step) { return step == 0 || place / step % 2 == 0; }

Row leading_columns(int step) {
  Row columns;
  for (int kv = 0; kv + step < kSide; ++kv) columns[kv] = leads(kv, step);
  return columns;
}

/// How often all of a group of weights are dropped, against the `chance` of that. `all(q)` has a
/// bit for the group that begins at each key, and that spans `down` more rows and `right` more
/// columns.
void check_groups(int down, int right, double chance, auto all) {
  const Row columns = leading_columns(right);
  std::size_t count = 0, trials = 0;
  for (int q = 0; q + down < kSide; ++q) {
    if (!leads(q, down)) continue;
    count += (all(q) & columns).count();
    trials += columns.count();
  }
  CHECK_MESSAGE(is_binomial(count, trials, chance), count, " of ", trials, " at the chance ",
                chance, ", ", down, " down and ", right, " right");
}

TEST_CASE("dropout keeps its rate overall, in each row and in each column") {
  for (const double rate : kRates) {
    for (const bool transposed : {false, true}) {
      const Plane plane = draw(rate, {}, transposed);
      check_groups(0, 0, rate, [&](int q) { return plane[q]; });
      for (const Row& row : plane) REQUIRE(is_binomial(row.count(), kSide, rate));
    }
  }
}

TEST_CASE("dropout's neighbours and the corners of its rectangles are independent") {
  constexpr std::array kSteps{0, 1, 2, 3, 8, 64, 128};
  for (const double rate : kRates) {
    const Plane p = draw(rate);
    for (const int down : kSteps) {
      for (const int right : kSteps) {
        if (down + right == 0) continue;
        const auto beside = [&](int q) { return p[q] >> right; };
        check_groups(down, right, rate * rate, [&](int q) { return p[q] & beside(q + down); });
        if (down == 0 || right == 0) continue;
        check_groups(down, right, rate * rate, [&](int q) { return beside(q) & p[q + down]; });
        check_groups(down, right, std::pow(rate, 4),
                     [&](int q) { return p[q] & beside(q) & p[q + down] & beside(q + down); });
        // A structure of rank one would show in the parity, as it does with a sum or an exclusive
        // or.
        check_groups(down, right, (1 - std::pow(1 - 2 * rate, 4)) / 2,
                     [&](int q) { return p[q] ^ beside(q) ^ p[q + down] ^ beside(q + down); });
      }
    }
  }
}

TEST_CASE("dropout has no two rows or columns that resemble each other") {
  for (const bool transposed : {false, true}) {
    const Plane plane = draw(0.1, {}, transposed);
    int alike = 0;
    for (int i = 0; i < kSide; ++i) {
      for (int j = 0; j < i; ++j)
        alike += is_binomial((plane[i] & plane[j]).count(), kSide, 0.01) ? 0 : 1;
    }
    CHECK(alike == 0);
  }
}

TEST_CASE("dropout is independent across heads, batch entries, seeds and offsets") {
  constexpr fj::u64 kHigh = 1ULL << 32;
  const std::vector<Key> keys{{},
                              {.head = 1},
                              {.head = 2},
                              {.batch = 1},
                              {.seed = 0},
                              {.seed = 2},
                              {.seed = kHigh + 1},
                              {.offset = 1},
                              {.offset = 4},
                              {.offset = kHigh},
                              {.batch = 1, .head = 1}};
  for (const double rate : kRates) {
    std::vector<Plane> planes;
    for (const Key& key : keys) {
      const Plane plane = draw(rate, key);
      check_groups(0, 0, rate, [&](int q) { return plane[q]; });
      for (const Plane& other : planes) {
        check_groups(0, 0, rate * rate, [&](int q) { return plane[q] & other[q]; });
      }
      planes.push_back(plane);
    }
  }
}

}  // namespace
