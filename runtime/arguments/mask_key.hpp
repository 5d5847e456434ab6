#pragma once

#include <cstddef>
#include <cstdint>

#include "generator/analysis/analysis.hpp"
#include "runtime/backend/call.hpp"

namespace flashjit::detail {

/// A hash of all that a prepared mask was made from, but for what its tensors hold.
class MaskKey {
 public:
  explicit MaskKey(const Analysis& analysis);

  /// Never 0.
  [[nodiscard]] std::uint64_t of(const fj::Problem& problem, const Bindings& bindings,
                                 Workspace memory) const;

 private:
  std::uint64_t of_variant_;
  std::size_t inputs_, scalars_;  ///< the mask's, which come first among the variant's
  bool reads_batch_, reads_head_;
};

}  // namespace flashjit::detail
