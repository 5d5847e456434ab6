#include "generator/analysis/interpreter.hpp"

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <cstring>
#include <limits>

#include "generator/analysis/ranges.hpp"
#include "generator/analysis/verdict.hpp"

namespace flashjit::detail {
namespace {

constexpr float kNan = std::numeric_limits<float>::quiet_NaN();

using Index = std::array<std::int64_t, fj::kMaxInputRank>;

float from_fp16(std::uint16_t bits) {
  const int exponent = (bits >> 10) & 0x1F;
  const auto fraction = static_cast<float>(bits & 0x3FF);
  float size = exponent == 0 ? fraction * 0x1p-24F : std::ldexp(fraction + 1024, exponent - 25);
  if (exponent == 0x1F) size = fraction == 0 ? std::numeric_limits<float>::infinity() : kNan;
  return (bits & 0x8000) != 0 ? -size : size;
}

/// `node` is the load or the scan.
Value read(const fj::InputView& input, const Node& node, const Index& index) {
  std::int64_t offset = 0;
  for (std::size_t axis = 0; axis < index.size(); ++axis) {
    offset += index[axis] * input.strides[axis];
  }
  const auto stored = [&](auto value) {
    const std::int64_t bytes = offset * static_cast<std::int64_t>(sizeof value);
    std::memcpy(&value, static_cast<const char*>(input.data) + bytes, sizeof value);
    return value;
  };
  switch (node.storage) {
    case DType::boolean: return {stored(std::uint8_t{}) != 0 ? 1 : 0, 0};
    case DType::int8: return {stored(std::int8_t{}), 0};
    case DType::uint8: return {stored(std::uint8_t{}), 0};
    case DType::int16: return {stored(std::int16_t{}), 0};
    case DType::int32: return {stored(std::int32_t{}), 0};
    case DType::int64: return {stored(std::int64_t{}), 0};
    case DType::fp16: return {0, from_fp16(stored(std::uint16_t{}))};
    case DType::bf16:
      return {0, std::bit_cast<float>(std::uint32_t{stored(std::uint16_t{})} << 16)};
    case DType::fp32: return {0, stored(float{})};
    default: {
      const double value = stored(double{});
      return {0, node.type == ValueType::real64 ? value : static_cast<float>(value)};
    }
  }
}

std::int64_t place_on_axis(std::int64_t index, int size) {
  return std::clamp<std::int64_t>(index < 0 ? index + size : index, 0, size - 1);
}

Value load(const fj::InputView& input, const Node& node, std::span<const Value> indices) {
  Index index{};
  for (std::size_t axis = 0; axis < indices.size(); ++axis) {
    index[axis] = place_on_axis(indices[axis].integer, input.sizes[axis]);
  }
  return read(input, node, index);
}

/// Steps `index` through a box, last axis fastest. False once it has passed the last element.
bool advance(Index& index, const Index& first, const Index& last) {
  for (std::size_t axis = index.size(); axis-- > 0;) {
    if (++index[axis] <= last[axis]) return true;
    index[axis] = first[axis];
  }
  return false;
}

ValueBounds scan(const fj::InputView& input, const Node& node, std::span<const Value> ends) {
  Index first{};
  Index last{};
  std::int64_t count = 1;
  for (std::size_t axis = 0; axis < ends.size() / 2; ++axis) {
    const std::int64_t from = ends[2 * axis].integer;
    const std::int64_t to = ends[2 * axis + 1].integer;
    // Indices of both signs reach both ends of the axis.
    const bool whole_axis = from < 0 && to >= 0;
    first[axis] = whole_axis ? 0 : place_on_axis(from, input.sizes[axis]);
    last[axis] = place_on_axis(whole_axis ? -1 : to, input.sizes[axis]);
    count *= last[axis] - first[axis] + 1;
    if (count > kMaxScanElements) {
      if (is_real(node.type)) return ValueBounds::of({0, kNan});
      const Range range = storage_range(node.storage);
      return {{range.min, 0}, {range.max, 0}};
    }
  }
  Index index = first;
  ValueBounds bounds = ValueBounds::of(read(input, node, index));
  while (advance(index, first, last)) bounds.include(read(input, node, index));
  return bounds;
}

Value variable_value(Variable variable, const Environment& at) {
  switch (variable) {
    case Variable::score: return {0, at.score};
    case Variable::batch: return {at.sequence.batch, 0};
    case Variable::head: return {at.sequence.head, 0};
    case Variable::q: return {at.q, 0};
    case Variable::kv: return {at.kv, 0};
    case Variable::q_len: return {at.sequence.q_len, 0};
    case Variable::kv_len: return {at.sequence.kv_len, 0};
    case Variable::q_start: return {at.sequence.q_start, 0};
    case Variable::kv_start: return {at.sequence.kv_start, 0};
    case Variable::q_first: return {at.box.q_first, 0};
    case Variable::q_last: return {at.box.q_last, 0};
    case Variable::kv_first: return {at.box.kv_first, 0};
    default: return {at.box.kv_last, 0};
  }
}

}  // namespace

void ValueBounds::include(const Value& value) {
  min.integer = std::min(min.integer, value.integer);
  max.integer = std::max(max.integer, value.integer);
  // No comparison with NaN holds, so a bound that is NaN stays so.
  if (value.real < min.real || std::isnan(value.real)) min.real = value.real;
  if (value.real > max.real || std::isnan(value.real)) max.real = value.real;
}

Interpreter::Interpreter(const Analysis& analysis, std::span<const Expr> roots) {
  ExprMap<std::size_t> places;
  for (const Expr& expr : topological_order(roots)) {
    const Node& node = node_of(expr);
    Step step{expr, 0, {}};
    if (node.op == Op::scalar) {
      step.binding = analysis.scalar_index(node.name);
    } else if (!node.name.empty()) {
      step.binding = analysis.input_index(node.name);
    }
    for (const Expr& operand : node.operands) step.operands.push_back(places.at(operand));
    places.emplace(expr, steps_.size());
    steps_.push_back(std::move(step));
  }
  for (const Expr& root : roots) roots_.push_back(places.at(root));
  values_.resize(steps_.size());
  results_.resize(roots_.size());
}

std::span<const Value> Interpreter::run(const Environment& environment) {
  std::array<Value, std::size_t{2} * fj::kMaxInputRank> operands;
  for (std::size_t i = 0; i < steps_.size(); ++i) {
    const Step& step = steps_[i];
    for (std::size_t j = 0; j < step.operands.size(); ++j) operands[j] = values_[step.operands[j]];
    values_[i] = evaluate(step, {operands.data(), step.operands.size()}, environment);
  }
  for (std::size_t i = 0; i < roots_.size(); ++i) results_[i] = values_[roots_[i]];
  return results_;
}

Value Interpreter::evaluate(const Step& step, std::span<const Value> operands,
                            const Environment& environment) {
  const Node& node = node_of(step.expr);
  const auto input = [&]() -> const fj::InputView& {
    return environment.bindings->inputs[step.binding];
  };
  switch (node.op) {
    case Op::variable: return variable_value(node.variable, environment);
    case Op::scalar: {
      const fj::ScalarValue& scalar = environment.bindings->scalars[step.binding];
      return node.type == ValueType::real ? Value{0, scalar.real} : Value{scalar.integer, 0};
    }
    case Op::load: return load(input(), node, operands);
    case Op::scan_min: return scan(input(), node, operands).min;
    case Op::scan_max: return scan(input(), node, operands).max;
    case Op::summary_min: return environment.summaries[node.integer].min;
    case Op::summary_max: return environment.summaries[node.integer].max;
    default: return detail::apply(node, operands);
  }
}

}  // namespace flashjit::detail
