#include <algorithm>
#include <cstddef>
#include <functional>
#include <vector>

#include "generator/analysis/ranges.hpp"
#include "runtime/cpu/codegen/math.hpp"
#include "runtime/cpu/codegen/operations.hpp"
#include "runtime/cpu/codegen/tile_loops.hpp"
#include "runtime/cpu/codegen/units.hpp"
#include "support/fail.hpp"

namespace flashjit::detail::cpu {
namespace {

using enum Element;
using Parameters = Assembler::Parameters;

/// The outermost place in the loops where a node can be computed.
enum class Level : std::uint8_t { tile, column, cell };

Level level_of(Axis axis) {
  if (along_kv(axis)) return Level::cell;
  return along_q(axis) ? Level::column : Level::tile;
}

/// An fj::InputView in registers.
struct InputValues {
  Term data;
  std::vector<Term> strides;
  std::vector<Term> sizes;
};

InputValues read_view(const Term& bindings, std::size_t number) {
  const std::size_t view = offsetof(Bindings, inputs) + number * sizeof(fj::InputView);
  InputValues input{member(pointer, bindings, view + offsetof(fj::InputView, data)), {}, {}};
  for (std::size_t axis = 0; axis < fj::kMaxInputRank; ++axis) {
    input.strides.push_back(
        member(i64, bindings, view + offsetof(fj::InputView, strides) + axis * sizeof(fj::i64)));
    input.sizes.push_back(
        member(i32, bindings, view + offsetof(fj::InputView, sizes) + axis * sizeof(int)));
  }
  return input;
}

/// Gives a truth value, fp32, fp64 or a signed integer.
Term read_element(DType storage, const Term& data, const Term& offset) {
  const auto read = [&](Element element) { return load({element}, data, offset); };
  switch (storage) {
    case DType::boolean: return write_conversion(read(i8), i1);
    case DType::int8: return read(i8);
    case DType::uint8: return cast("zext", read(i8), i32);
    case DType::int16: return read(i16);
    case DType::int32: return read(i32);
    case DType::int64: return read(i64);
    case DType::fp16: return to_fp32(read(f16), fj::FloatType::fp16);
    case DType::bf16: return to_fp32(read(i16), fj::FloatType::bf16);
    case DType::fp32: return read(f32);
    case DType::fp64: return read(f64);
    case DType::e4m3:
    case DType::e5m2: break;
  }
  fail<InternalError>("an input has the unknown type {}", static_cast<int>(storage));
}

/// Writes the loops that evaluate some expressions on a tile. What does not depend on q or the
/// score is a scalar, and integers have 32 bits wherever their ranges allow.
class TileExpressions {
 public:
  /// The function's first two parameters are the Bindings and the TilePlace.
  TileExpressions(const Analysis& analysis, const Parameters& parameters, int lanes,
                  Transcendentals transcendentals)
      : analysis_(analysis),
        bindings_(parameters[0]),
        place_(parameters[1]),
        loops_(place_, lanes),
        transcendentals_(transcendentals) {
    for (std::size_t i = 0; i < analysis.inputs.size(); ++i)
      inputs_.push_back(read_view(bindings_, i));
  }

  /// Within `use`, the two functions below give the values at `cell`.
  void evaluate(const std::vector<Expr>& roots, const Term* scores,
                const std::function<void(const Term& cell)>& use) {
    const std::vector<Expr> order = topological_order(roots);
    const Axes axes(roots);
    const auto write_level = [&](Level level) {
      for (const Expr& expr : order) {
        if (level_of(axes(expr)) != level) continue;
        values_[expr] = write_conversion(write_node(expr), element_of(expr));
      }
    };
    write_level(Level::tile);
    loops_.each_column([&](const Term& column) {
      q_ = loops_.queries(column);
      write_level(Level::column);
      loops_.each_key(column, [&](const Term& cell, const Term& kv) {
        kv_ = kv;
        if (scores != nullptr) score_ = load(loops_.floats(), *scores, cell);
        write_level(Level::cell);
        use(cell);
      });
    });
  }

  [[nodiscard]] Term vector_of(const Expr& expr) const {
    return broadcast(values_.at(expr), loops_.floats().lanes);
  }

  /// Of the element that `read` reads, in a contiguous tensor of its input's shape.
  Term element_number(const Expr& read) {
    const Node& node = node_of(read);
    Term number = place_.assembler->integer(0);
    for (std::size_t axis = 0; axis < node.operands.size(); ++axis) {
      number = number * resize(input_of(node).sizes[axis], i64) + index(node, axis);
    }
    return broadcast(number, loops_.floats().lanes);
  }

 private:
  Element element_of(const Expr& expr) {
    if (expr.type() == ValueType::integer) return ranges_(expr).fits_32_bits() ? i32 : i64;
    if (expr.type() == ValueType::real64) return f64;
    return expr.type() == ValueType::real ? f32 : i1;
  }

  /// The caller converts the result to the node's own type.
  Term write_node(const Expr& expr) {
    Assembler& a = *place_.assembler;
    const Node& node = node_of(expr);
    const Element element = element_of(expr);
    switch (node.op) {
      case Op::constant:
        return is_real(node.type) ? a.real(node.real, element) : a.integer(node.integer, element);
      case Op::variable: return write_variable(node.variable);
      case Op::scalar:
        return member(element == f32 ? f32 : i32, bindings_,
                      offsetof(Bindings, scalars) +
                          analysis_.scalar_index(node.name) * sizeof(fj::ScalarValue));
      case Op::load: return write_load(node);
      case Op::convert: return values_.at(node.operands[0]);
      default: return write_operation(node.op, operands_of(expr), transcendentals_);
    }
  }

  std::vector<Term> operands_of(const Expr& expr) {
    const std::vector<Expr>& operands = node_of(expr).operands;
    const auto wide = [&](const Expr& part) { return element_of(part) == i64; };
    const bool widen = wide(expr) || std::ranges::any_of(operands, wide);
    std::vector<Term> values;
    for (const Expr& operand : operands) {
      const Term& value = values_.at(operand);
      values.push_back(widen && value.type.element == i32 ? resize(value, i64) : value);
    }
    return values;
  }

  [[nodiscard]] Term write_variable(Variable variable) const {
    const auto field = [&](std::size_t offset) {
      return member(i32, place_, offsetof(TilePlace, sequence) + offset);
    };
    switch (variable) {
      case Variable::score: return score_;
      case Variable::q: return q_;
      case Variable::kv: return kv_;
      case Variable::batch: return field(offsetof(Sequence, batch));
      case Variable::head: return field(offsetof(Sequence, head));
      case Variable::q_len: return field(offsetof(Sequence, q_len));
      case Variable::kv_len: return field(offsetof(Sequence, kv_len));
      case Variable::q_start: return field(offsetof(Sequence, q_start));
      case Variable::kv_start: return field(offsetof(Sequence, kv_start));
      default: fail<InternalError>("'{}' has no value at a single score", variable_name(variable));
    }
  }

  [[nodiscard]] const InputValues& input_of(const Node& read) const {
    return inputs_.at(analysis_.input_index(read.name));
  }

  /// Counted from the end if negative, and then clamped.
  Term index(const Node& read, std::size_t axis) {
    const Expr& operand = read.operands[axis];
    Term given = values_.at(operand);
    const Term size = resize(input_of(read).sizes[axis], given.type.element);
    if (ranges_(operand).min < 0) {
      const Term zero = place_.assembler->integer(0, given.type.element);
      given = intrinsic("smax", {select(compare("slt", given, zero), given + size, given), zero});
    }
    return resize(intrinsic("smin", {given, size + -1}), i64);
  }

  Term write_load(const Node& read) {
    const InputValues& input = input_of(read);
    Term offset = place_.assembler->integer(0);
    for (std::size_t axis = 0; axis < read.operands.size(); ++axis) {
      offset = offset + index(read, axis) * input.strides[axis];
    }
    return read_element(read.storage, input.data, offset);
  }

  const Analysis& analysis_;
  Term bindings_;
  Term place_;
  TileLoops loops_;
  Transcendentals transcendentals_;
  Ranges ranges_;
  std::vector<InputValues> inputs_;
  ExprMap<Term> values_;
  Term q_, kv_, score_;
};

void write_mask(Assembler& a, const Analysis& analysis, int lanes) {
  a.function("mask", {pointer, pointer, pointer, pointer}, [&](const Parameters& p) {
    TileExpressions tile(analysis, p, lanes, Transcendentals::libm);
    const Expr mask = analysis.variant.mask();
    const Local any = a.local(broadcast(a.integer(0, i32), lanes));
    tile.evaluate({mask}, nullptr, [&](const Term& cell) {
      const Term visible = resize(tile.vector_of(mask), i32);
      store(visible, p[2], cell);
      any.set(binary("or", any.get(), visible));
    });
    store(any.get(), p[3], a.integer(0));
  });
}

void write_score(Assembler& a, const Analysis& analysis, int lanes) {
  a.function("score", {pointer, pointer, pointer}, [&](const Parameters& p) {
    TileExpressions tile(analysis, p, lanes, Transcendentals::vectorised);
    const Expr score = analysis.variant.score();
    tile.evaluate({score}, &p[2],
                  [&](const Term& cell) { store(tile.vector_of(score), p[2], cell); });
  });
}

void write_derive(Assembler& a, const Analysis& analysis, const Derivative& derivative, int lanes) {
  const Expr score = analysis.variant.score();
  const auto& reads = derivative.by_loads;
  std::vector<Expr> roots{score, derivative.by_score};
  for (const LoadDerivative& read : reads) roots.insert(roots.end(), {read.load, read.factor});

  a.function("derive", {pointer, pointer, pointer, pointer, pointer, pointer},
             [&](const Parameters& p) {
               TileExpressions tile(analysis, p, lanes, Transcendentals::vectorised);
               tile.evaluate(roots, &p[2], [&](Term cell) {
                 store(tile.vector_of(score), p[2], cell);
                 store(tile.vector_of(derivative.by_score), p[3], cell);
                 for (const LoadDerivative& read : reads) {
                   store(tile.vector_of(read.factor), p[4], cell);
                   store(tile.element_number(read.load), p[5], cell);
                   cell = cell + kTileSize;
                 }
               });
             });
}

}  // namespace

void write_variant(Assembler& a, const Analysis& analysis, int lanes) {
  if (analysis.has_mask()) write_mask(a, analysis, lanes);
  if (!analysis.has_score_function()) return;
  write_score(a, analysis, lanes);
  if (analysis.derivative) write_derive(a, analysis, *analysis.derivative, lanes);
}

}  // namespace flashjit::detail::cpu
