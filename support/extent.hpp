#pragma once

#include <algorithm>

namespace flashjit::detail {

/// [begin, end) of tokens, rows or heads.
struct Extent {
  int begin = 0;
  int end = 0;

  [[nodiscard]] int size() const { return std::max(end - begin, 0); }
  [[nodiscard]] bool empty() const { return end <= begin; }
  [[nodiscard]] bool contains(Extent other) const {
    return begin <= other.begin && other.end <= end;
  }
  [[nodiscard]] Extent within(Extent other) const {
    return {std::max(begin, other.begin), std::min(end, other.end)};
  }
  [[nodiscard]] Extent hull(Extent other) const {
    return {std::min(begin, other.begin), std::max(end, other.end)};
  }
  [[nodiscard]] Extent shifted(int offset) const { return {begin + offset, end + offset}; }

  [[nodiscard]] int num_pieces(int length) const { return (size() + length - 1) / length; }
  [[nodiscard]] Extent piece(int number, int length) const {
    return Extent{begin, begin + length}.shifted(number * length).within(*this);
  }
  auto operator<=>(const Extent&) const = default;
};

}  // namespace flashjit::detail
