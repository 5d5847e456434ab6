// The score function, its parts and its derivative, as templates/common/score_parts.cuh and
// input_gradients.cuh use them.
#include <algorithm>
#include <array>
#include <cmath>

#include <fmt/format.h>
#include <fmt/ranges.h>

#include "generator/analysis/cost.hpp"
#include "generator/analysis/parts.hpp"
#include "generator/emit/expression.hpp"
#include "generator/emit/kernel.hpp"
#include "generator/expr/node.hpp"

namespace flashjit::detail {
namespace {

constexpr std::string_view kArguments =
    "const Context& at, float product, float scale, int q, int kv";

Statements emit_in_score(const Analysis& analysis, std::span<const Expr> roots,
                         std::span<const Expr> known = {}) {
  return emit_statements(analysis, roots, known, Rounding::as_in_score);
}

/// The members of every kind of read.
std::string emit_read(const Analysis& analysis, const Expr& load) {
  const Node& node = node_of(load);
  const Statements indices = emit_in_score(analysis, node.operands);
  return fmt::format("  using Storage = storage::{};\n  static constexpr int kInput = {};\n{}",
                     storage_name(load), analysis.input_index(node.name),
                     emit_function("i64 offset(const Context& at, int q, int kv)", indices.text,
                                   emit_input_offset(analysis, load, indices.values)));
}

std::string emit_tile(const Analysis& analysis, const std::optional<Expr>& load) {
  if (!load) return "  using Tile = void;\n";
  const Node& node = node_of(*load);
  const Statements index = emit_in_score(analysis, {&node.operands[key_axis(*load)], 1});
  return fmt::format(
      "  struct Tile {{\n{}  static constexpr int kRank = {}, kAxis = {};\n{}  }};\n",
      emit_read(analysis, *load), node.operands.size(), key_axis(*load),
      emit_function("i64 index(const Context& at, int kv)", index.text, index.values[0]));
}

std::string emit_joint_axes(const Analysis& analysis, const Expr& load) {
  const std::vector<Expr>& operands = node_of(load).operands;
  unsigned axes = 0;
  for (std::size_t i = 0; i < operands.size(); ++i) axes |= is_joint(operands[i]) ? 1U << i : 0;
  const Statements indices = emit_in_score(analysis, operands);
  return fmt::format("  static constexpr u32 kJointAxes = {};\n", axes) +
         emit_function("Indices indices(const Context& at, int q, int kv)", indices.text,
                       fmt::format("{{{{{}}}}}", fmt::join(indices.values, ", ")));
}

std::string emit_separable(const Analysis& analysis, const ScoreParts& found) {
  std::string text;
  std::string visits;
  int count = 0;
  std::size_t widest = 1;
  for (std::size_t i = 0; i < found.parts.size(); ++i) {
    const auto& [load, place] = found.parts[i];
    if (place != Place::separable) continue;
    text += fmt::format(
        "  struct Separable{0} {{\n  static constexpr int kIndex = {0};\n{1}{2}"
        "  FJ_DEVICE static void give(auto& values, auto x) {{ values.value_{3} = x; }}\n  }};\n",
        count, emit_read(analysis, load), emit_joint_axes(analysis, load), i);
    visits += fmt::format(" visit(Separable{}{{}}); ", count++);
    widest = std::max<std::size_t>(widest, size_of(node_of(load).storage));
  }
  return text + fmt::format(
                    "  static constexpr int kNumSeparable = {}, kSeparableBytes = {};\n"
                    "  FJ_DEVICE static void for_each_separable(auto visit) {{{}}}\n",
                    count, widest, visits);
}

std::string emit_values(const Analysis& analysis, std::string_view name, const ScoreParts& found) {
  std::string text = fmt::format("  struct {} {{\n", name);
  std::string from_tile;
  for (std::size_t i = 0; i < found.parts.size(); ++i) {
    text += fmt::format("  {} value_{};\n", holding_type(found.parts[i].value), i);
    if (found.parts[i].place == Place::tile) from_tile = fmt::format(" value_{} = x; ", i);
  }
  for (const Place place : {Place::uniform, Place::query, Place::key, Place::diagonal}) {
    std::string finding;
    std::string taking;
    for (std::size_t i = 0; i < found.parts.size(); ++i) {
      if (found.parts[i].place != place) continue;
      const Statements code = emit_in_score(analysis, {&found.parts[i].value, 1});
      finding += fmt::format(" {{\n{}value_{} = {};\n}} ", code.text, i, code.values[0]);
      taking += fmt::format(" value_{0} = change(from.value_{0}); ", i);
    }
    text += fmt::format(
        "  FJ_DEVICE void find_{0}(const Context& at, int q, int kv) {{{1}}}\n"
        "  FJ_DEVICE void take_{0}(const {2}& from, auto change) {{{3}}}\n",
        name_of(place), finding, name, taking);
  }
  return text + fmt::format("  FJ_DEVICE void take_tile(auto x) {{{}}}\n{}{}  }};\n", from_tile,
                            emit_tile(analysis, found.tile()), emit_separable(analysis, found));
}

/// Conversions of integers are, and most factors are those or constants.
bool is_always_finite(const Expr& factor) {
  const Node& node = node_of(factor);
  if (node.op == Op::constant) return std::isfinite(node.real);
  if (node.op == Op::negate) return is_always_finite(node.operands[0]);
  return node.op == Op::convert && !is_real(node.operands[0].type());
}

std::string emit_loads(const Analysis& analysis, std::span<const LoadDerivative> loads,
                       bool packs_heads) {
  const Expr score = analysis.variant.score();
  const Axes axes({&score, 1});
  std::string text = fmt::format("  static constexpr int kNumLoads = {};\n", loads.size());
  std::string visits;
  for (std::size_t i = 0; i < loads.size(); ++i) {
    const auto& [input, load, factor] = loads[i];
    const Node& node = node_of(load);
    const Statements indices = emit_in_score(analysis, node.operands);
    const Place place = packs_heads ? Place::scattered : place_of(load, axes);
    text += fmt::format(
        "  struct Load{0} {{\n  static constexpr int kIndex = {0}, kInput = {1};\n"
        "  static constexpr FloatType kType = FloatType::{2};\n"
        "  static constexpr Place kPlace = Place::{3};\n"
        "  static constexpr bool kHasFiniteFactor = {4};\n{5}{6}  }};\n",
        i, input, name_of(size_of(node.storage) == 2 ? node.storage : fp32), name_of(place),
        is_always_finite(factor),
        emit_function(fmt::format("i64 element({})", kArguments), indices.text,
                      emit_gradient_offset(analysis, load, indices.values)),
        place == Place::separable ? emit_joint_axes(analysis, load) : "");
    visits += fmt::format(" visit(Load{}{{}}); ", i);
  }
  return text + fmt::format("  FJ_DEVICE static void for_each_load(auto visit) {{{}}}\n", visits);
}

/// Those whose gradients this kernel gives.
std::vector<LoadDerivative> loads_of(const Analysis& analysis, const KernelSpec& kernel) {
  const Expr score = analysis.variant.score();
  const Axes axes({&score, 1});
  std::vector<LoadDerivative> loads = analysis.derivative.value().by_loads;
  std::erase_if(loads, [&](const LoadDerivative& x) {
    const bool is_by_queries = kernel.tiles_by_queries && place_of(x.load, axes) == Place::tile;
    return is_by_queries != (kernel.kind == KernelKind::backward_dq);
  });
  return loads;
}

std::string emit_derivative(const Analysis& analysis, const ScoreParts& of_score,
                            const KernelSpec& kernel) {
  const Derivative& derivative = analysis.derivative.value();
  const std::vector<LoadDerivative> loads = loads_of(analysis, kernel);
  const bool has_unit_slope = same(derivative.by_score, Expr(1.0));
  const bool weights_first =
      has_unit_slope && !of_score.is_bulky &&
      std::ranges::none_of(loads, [](const LoadDerivative& x) {
        return depends_on(x.factor, Variable::score) || depends_on(x.load, Variable::score);
      });
  // With the weights at hand, the score is not needed again.
  std::vector<Expr> roots{weights_first ? Expr(0.0) : analysis.variant.score(),
                          derivative.by_score};
  for (const LoadDerivative& load : loads) roots.push_back(load.factor);
  const ScoreParts parts =
      kernel.packs_heads()
          ? ScoreParts{}
          : with_parts_of(weights_first ? ScoreParts{} : of_score, roots[0], roots);
  const Statements code = emit_in_score(analysis, roots, parts.values());
  return fmt::format("  static constexpr bool kUnitSlope = {}, kWeightsFirst = {};\n",
                     has_unit_slope, weights_first) +
         emit_loads(analysis, loads, kernel.packs_heads()) +
         emit_values(analysis, "SlopeValues", parts) +
         emit_function(
             fmt::format("Differential<kNumLoads> differentiate({}, const SlopeValues& reads)",
                         kArguments),
             code.text,
             fmt::format("{{{}, {}, {{{}}}}}", code.values[0], code.values[1],
                         fmt::join(std::span(code.values).subspan(2), ", ")));
}

/// The two factors of `cap * tanh(...)`, if one call has one cap.
std::optional<std::array<Expr, 2>> split_cap(const Expr& score) {
  const Node& node = node_of(score);
  if (node.op != Op::multiply || node.type != ValueType::real) return std::nullopt;
  for (const int first : {0, 1}) {
    const Expr& cap = node.operands[first];
    const Expr& rest = node.operands[1 - first];
    const bool is_fixed = node_of(cap).op == Op::constant || node_of(cap).op == Op::scalar;
    if (is_fixed && node_of(rest).op == Op::tanh) return std::array{cap, rest};
  }
  return std::nullopt;
}

std::string emit_cap(const Analysis& analysis, const std::optional<Expr>& cap) {
  const Expr factor = cap.value_or(Expr(1.0));
  const Statements code = emit_in_score(analysis, {&factor, 1});
  return fmt::format("  static constexpr bool kHasCap = {};\n", cap.has_value()) +
         emit_function("float cap(const Context& at)", code.text, code.values[0]);
}

}  // namespace

std::string emit_score(const Analysis& analysis, const KernelSpec& kernel, bool stages_tile) {
  const Expr score = analysis.variant.score();
  // Parts are for tiles whose rows are consecutive queries of one head.
  const ScoreParts parts =
      kernel.packs_heads() ? ScoreParts{.parts = {}, .is_bulky = cost_of(score) > kMostUnrolledCost}
                           : parts_of_score(score, stages_tile);
  // The softmax takes a cap as it does a plain scale, so `score` leaves it out.
  const auto capped = kernel.attends() ? split_cap(score) : std::nullopt;
  const std::array roots{score, capped ? capped->back() : score};
  const Statements code = emit_in_score(analysis, roots, parts.values());
  const std::string text =
      fmt::format("  static constexpr bool kBulkyScore = {};\n", parts.is_bulky) +
      emit_values(analysis, "ScoreValues", parts) +
      emit_function(fmt::format("float score({}, const ScoreValues& reads)", kArguments), code.text,
                    code.values[1]);
  if (kernel.attends())
    return text + emit_cap(analysis, capped ? std::optional(capped->front()) : std::nullopt);
  return text + emit_derivative(analysis, parts, kernel);
}

}  // namespace flashjit::detail
