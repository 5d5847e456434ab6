// Ranges of integers. The host includes this file too.
#pragma once

namespace fj {

constexpr int least(int a, int b) { return a < b ? a : b; }
constexpr int greatest(int a, int b) { return a < b ? b : a; }
constexpr int clamped(int x, int low, int high) { return least(greatest(x, low), high); }

// Both ends are included.
struct Interval {
  int min;
  int max;

  [[nodiscard]] constexpr bool empty() const { return min > max; }
  [[nodiscard]] constexpr int size() const { return max + 1 - min; }
  [[nodiscard]] constexpr bool contains(int x) const { return min <= x && x <= max; }
  constexpr Interval operator&(Interval other) const {
    return {greatest(min, other.min), least(max, other.max)};
  }
};

}  // namespace fj
