#include "generator/analysis/ranges.hpp"

#include <algorithm>
#include <bit>
#include <vector>

#include "templates/common/problem.cuh"

namespace flashjit::detail {
namespace {

static_assert(kMaxPosition > fj::kMaxLength && kMaxPosition < Band::kUnbounded);

// Holds any sum or product of two 64-bit integers.
using Wide = __int128;

template <class T>
Range range_of_type() {
  return {std::numeric_limits<T>::min(), std::numeric_limits<T>::max()};
}

Range spanning(std::initializer_list<Wide> values) {
  const auto [least, greatest] = std::minmax(values);
  const Range whole;
  if (least < whole.min || greatest > whole.max) return {.wraps = true};
  return {static_cast<std::int64_t>(least), static_cast<std::int64_t>(greatest)};
}

/// For an operation that is monotonic in each operand while the other is held.
template <class Operation>
Range corners(const Range& a, const Range& b, Operation operation) {
  return spanning({operation(a.min, b.min), operation(a.min, b.max), operation(a.max, b.min),
                   operation(a.max, b.max)});
}

Wide floor_quotient(Wide a, Wide b) { return a / b - (a % b != 0 && (a < 0) != (b < 0) ? 1 : 0); }

Range quotient_range(const Range& a, const Range& b) {
  if (b.min > 0 || b.max < 0) return corners(a, b, floor_quotient);
  // The extremes lie at the divisors 1 and -1, and the divisor 0 gives 0.
  const Wide positive = b.max > 0 ? 1 : 0;
  const Wide negative = b.min < 0 ? -1 : 0;
  return spanning({a.min * positive, a.max * positive, a.min * negative, a.max * negative, 0});
}

Range remainder_range(const Range& a, const Range& b) {
  const std::int64_t greatest = std::max<std::int64_t>(b.max, 1) - 1;
  return {std::min<std::int64_t>(b.min, -1) + 1, a.min >= 0 ? std::min(greatest, a.max) : greatest};
}

Range bitwise_range(Op op, const Range& a, const Range& b) {
  if (op == Op::bit_and && (a.min >= 0 || b.min >= 0)) {
    const Range whole;
    return {0, std::min(a.min >= 0 ? a.max : whole.max, b.min >= 0 ? b.max : whole.max)};
  }
  const Range both = hull(a, b);
  const int bits = std::bit_width(static_cast<std::uint64_t>(std::max(both.max, ~both.min)));
  const Wide limit = Wide{1} << bits;
  return spanning({both.min >= 0 ? 0 : -limit, limit - 1});
}

Range shift_range(Op op, const Range& a, const Range& count) {
  const Range clamped{std::clamp<std::int64_t>(count.min, 0, 63),
                      std::clamp<std::int64_t>(count.max, 0, 63)};
  return corners(a, clamped, [op](Wide value, Wide bits) {
    return op == Op::shift_left ? value * (Wide{1} << bits) : value >> bits;
  });
}

}  // namespace

Range hull(const Range& a, const Range& b) {
  return {std::min(a.min, b.min), std::max(a.max, b.max)};
}

Range storage_range(DType storage) {
  switch (storage) {
    case DType::boolean: return {0, 1};
    case DType::int8: return range_of_type<std::int8_t>();
    case DType::uint8: return range_of_type<std::uint8_t>();
    case DType::int16: return range_of_type<std::int16_t>();
    case DType::int32: return range_of_type<std::int32_t>();
    default: return {};
  }
}

Range result_range(Op op, std::span<const Range> operands) {
  const Range& a = operands.front();
  const Range& b = operands.back();
  switch (op) {
    case Op::add: return corners(a, b, [](Wide x, Wide y) { return x + y; });
    case Op::subtract: return corners(a, b, [](Wide x, Wide y) { return x - y; });
    case Op::multiply: return corners(a, b, [](Wide x, Wide y) { return x * y; });
    case Op::floor_divide: return quotient_range(a, b);
    case Op::modulo: return remainder_range(a, b);
    case Op::negate: return spanning({-Wide{a.min}, -Wide{a.max}});
    case Op::abs:
      return spanning(
          {std::max<Wide>({0, a.min, -Wide{a.max}}), std::max<Wide>(-Wide{a.min}, a.max)});
    case Op::min: return {std::min(a.min, b.min), std::min(a.max, b.max)};
    case Op::max: return {std::max(a.min, b.min), std::max(a.max, b.max)};
    case Op::bit_and:
    case Op::bit_or:
    case Op::bit_xor: return bitwise_range(op, a, b);
    case Op::bit_not: return {~a.max, ~a.min};
    case Op::shift_left:
    case Op::shift_right: return shift_range(op, a, b);
    case Op::select: return hull(operands[1], b);
    case Op::convert: return {a.min, a.max};
    default: return {};
  }
}

Range Ranges::operator()(const Expr& expr) {
  if (const auto found = known_.find(expr); found != known_.end()) return found->second;
  return known_.emplace(expr, compute(node_of(expr))).first->second;
}

Range Ranges::compute(const Node& node) {
  if (is_real(node.type)) return {};
  if (node.op == Op::constant) return {node.integer, node.integer};
  if (node.type == ValueType::boolean) return {0, 1};
  switch (node.op) {
    case Op::variable:
      return {0, node.variable == Variable::head ? fj::kMaxHeads - 1 : kMaxPosition};
    case Op::scalar: return storage_range(DType::int32);
    case Op::load:
    case Op::scan_min:
    case Op::scan_max: return storage_range(node.storage);
    case Op::summary_min:
    case Op::summary_max: {
      if (tiles_ == nullptr) return {};
      const Range range = (*this)(tiles_->summaries.at(node.integer).value);
      return {range.min, range.max};
    }
    default: break;
  }
  std::vector<Range> operands;
  operands.reserve(node.operands.size());
  for (const Expr& operand : node.operands) operands.push_back((*this)(operand));
  return result_range(node.op, operands);
}

}  // namespace flashjit::detail
