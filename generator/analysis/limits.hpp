#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <vector>

#include "generator/analysis/analysis.hpp"
#include "generator/analysis/ranges.hpp"

/// The sides of a band, how they combine, and how a linear inequality becomes one.
namespace flashjit::detail {

/// In the order of Band's members. A side without a value is open.
struct Limits {
  enum Side : std::uint8_t { q_min, q_max, kv_min, kv_max, diagonal_min, diagonal_max };
  static constexpr std::array kSides = {q_min, q_max, kv_min, kv_max, diagonal_min, diagonal_max};

  std::array<std::optional<Expr>, kSides.size()> sides;

  [[nodiscard]] Band band() const;
};

/// Everything if `condition`, which is free of q and kv, holds; else nothing.
Limits all_or_nothing(const Expr& condition);
Limits intersection(Ranges& ranges, const Limits& a, const Limits& b);
/// A band that holds both.
Limits enclosure(Ranges& ranges, const Limits& a, const Limits& b);
/// A condition, free of q and kv, under which `inner` is at least as tight as `outer` on each side.
Expr lies_within(Ranges& ranges, const Limits& inner, const Limits& outer);
/// `condition` is free of q and kv.
Limits choose(const Expr& condition, const Limits& then, const Limits& otherwise);

struct Addend {
  Expr value;
  std::int64_t factor = 1;
};

/// Holds every pair that satisfies an inequality and, if `exact`, no other.
struct Solution {
  Limits limits;
  bool exact = false;
};

/// Solves `sum of the integer terms <= 0`, where the sum itself never overflows.
Solution solve_inequality(Ranges& ranges, std::vector<Addend> terms);

}  // namespace flashjit::detail
