#pragma once

#include <cstdint>
#include <limits>
#include <span>

#include "generator/analysis/analysis.hpp"
#include "generator/expr/node.hpp"

namespace flashjit::detail {

/// Bounds positions, lengths, starts and the batch index. Kernels also evaluate expressions up to a
/// tile past the end of the longest sequence.
constexpr std::int64_t kMaxPosition = (std::int64_t{1} << 28) + 1024;

/// The values, both ends included, that an integer or a truth value can take in any call.
struct Range {
  std::int64_t min = std::numeric_limits<std::int64_t>::min();
  std::int64_t max = std::numeric_limits<std::int64_t>::max();
  /// The node's own operation may overflow 64 bits. The range is then the whole type.
  bool wraps = false;

  [[nodiscard]] bool within(std::int64_t least, std::int64_t greatest) const {
    return least <= min && max <= greatest;
  }
  /// If this holds for a node and its operands, 32-bit arithmetic gives the node's exact value.
  [[nodiscard]] bool fits_32_bits() const {
    return within(std::numeric_limits<std::int32_t>::min(),
                  std::numeric_limits<std::int32_t>::max());
  }
};

Range hull(const Range& a, const Range& b);
/// What an element of an integer or boolean input can hold.
Range storage_range(DType storage);
/// The range of an operation on integers.
Range result_range(Op op, std::span<const Range> operands);

/// Finds and remembers the ranges of nodes. A real node has the whole range.
class Ranges {
 public:
  Ranges() = default;
  /// Also knows the ranges of the summaries of `tiles`, which must outlive it.
  explicit Ranges(const TileAnalysis& tiles) : tiles_(&tiles) {}

  Range operator()(const Expr& expr);

 private:
  Range compute(const Node& node);

  const TileAnalysis* tiles_ = nullptr;
  ExprMap<Range> known_;
};

}  // namespace flashjit::detail
