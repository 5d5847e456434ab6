#pragma once

#include <cstdint>
#include <span>
#include <unordered_set>

#include "flashjit/expr.hpp"

namespace flashjit::detail {

/// What a value varies with among the scores of one head of one sequence. That decides where it can
/// be computed and kept, and how its gradient can be summed.
enum class Axis : std::uint8_t {
  none,      ///< `slopes[head]`
  query,     ///< `gates[q]`
  key,       ///< `kv < lengths[batch]`
  diagonal,  ///< only kv - q: `table[abs(q - kv)]`, `kv <= q`
  pair,      ///< `bias[q, kv]`, and all that reads the score
};

constexpr bool along_both(Axis axis) { return axis == Axis::diagonal || axis == Axis::pair; }
constexpr bool along_q(Axis axis) { return axis == Axis::query || along_both(axis); }
constexpr bool along_kv(Axis axis) { return axis == Axis::key || along_both(axis); }

/// Whether its axis is `none`. Takes constant time.
bool is_uniform(const Expr& expr);

/// The axes of some expressions and all their parts. Where in doubt, it gives the wider axis.
class Axes {
 public:
  /// The roots must outlive it.
  explicit Axes(std::span<const Expr> roots);

  [[nodiscard]] Axis operator()(const Expr& part) const;

 private:
  std::unordered_set<const Node*> constant_on_diagonals_;
};

}  // namespace flashjit::detail
