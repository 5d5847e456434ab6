#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "flashjit/plan.hpp"
#include "generator/expr/node.hpp"
#include "runtime/distributed/schedule/region.hpp"
#include "templates/common/problem.cuh"

namespace flashjit::distributed::detail {

struct Survey;

/// What the host can prove about a mask, for all batch entries and heads at once, in tokens.
/// It may call a hidden pair visible, but never the reverse.
struct Visibility {
  static constexpr int kOpen = 1 << 29;

  Extent q{0, kOpen};
  Extent kv{0, kOpen};
  Extent diagonals{-kOpen, kOpen};  ///< of kv - q
  /// False if the rest of the mask hides a whole box. May be absent.
  std::function<bool(Extent q, Extent kv)> may_see{};
  /// The values of the mask's scalars that all this rests on.
  std::vector<std::pair<std::string, fj::ScalarValue>> assumed{};
  /// May be absent. It takes the place of `may_see`.
  std::shared_ptr<const Survey> survey{};

  /// The block without the outer rows and columns that are hidden; empty if nothing is seen.
  [[nodiscard]] Block trim(Block block) const;
  /// The pairs of a trimmed block that may be seen, for one head.
  [[nodiscard]] std::int64_t pairs(const Block& block) const;
  /// Rising ranges that hold every key that one of the queries sees. Needs the survey.
  [[nodiscard]] std::vector<Extent> keys_of(Extent queries) const;
};

Expr renamed(const Expr& root, Variable from, Variable to);

/// `shape` has its defaults filled in. If one of the mask's scalars has neither a value nor a
/// fallback, the result holds whatever values they take.
Visibility visibility_of(const Variant& variant, const Shape& shape,
                         std::span<const ScalarBinding> scalars);

}  // namespace flashjit::distributed::detail
