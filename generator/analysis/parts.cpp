#include "generator/analysis/parts.hpp"

#include <algorithm>
#include <array>
#include <ranges>

#include "generator/analysis/cost.hpp"
#include "generator/expr/node.hpp"

namespace flashjit::detail {
namespace {

// Each takes registers while the products run.
constexpr int kMostPartsInPlace = 4;
constexpr int kMostSeparable = 2;

bool reads_keys(const Expr& index) { return depends_on(index, Variable::kv); }

/// The key's position, plus or minus something fixed.
bool follows_keys(const Expr& index) {
  if (same(index, variable(Variable::kv))) return true;
  const Node& node = node_of(index);
  if (node.op != Op::add && node.op != Op::subtract) return false;
  const auto& operands = node.operands;
  return (is_uniform(operands[1]) && follows_keys(operands[0])) ||
         (node.op == Op::add && is_uniform(operands[0]) && follows_keys(operands[1]));
}

bool is_separable(const Expr& index) {
  if (!is_joint(index)) return true;
  const Node& node = node_of(index);
  const bool is_linear =
      node.op == Op::add || node.op == Op::subtract || node.op == Op::negate ||
      (node.op == Op::multiply && std::ranges::any_of(node.operands, is_uniform));
  return is_linear && std::ranges::all_of(node.operands, is_separable);
}

bool is_worth_sharing(const Expr& value) {
  if (depends_on(value, kUsesInput)) return true;
  // Converting to a float takes the unit that the exponentials need.
  return cost_of(value) > (value.type() == ValueType::real ? 1 : 3);
}

/// Takes the largest parts of `roots` that do not vary with each pair, except those in `fixed`.
void add_parts(ScoreParts& found, std::span<const Expr> roots, const ExprSet& fixed,
               bool stages_tile) {
  const Axes axes(roots);
  ExprSet needed;
  for (const Expr& root : roots) needed.insert(root);
  const std::vector<Expr> order = topological_order(roots);
  for (const Expr& term : std::views::reverse(order)) {
    if (!needed.contains(term) || fixed.contains(term)) continue;
    const Node& node = node_of(term);
    Place place = node.op == Op::load        ? place_of(term, axes)
                  : axes(term) == Axis::pair ? Place::scattered
                                             : static_cast<Place>(axes(term));
    if (place == Place::tile && (!stages_tile || found.tile() || size_of(node.storage) > 4)) {
      place = Place::separable;
    }
    const bool fits = place != Place::scattered &&
                      std::ranges::count(found.parts, place, &ScoreParts::Part::place) <
                          (place == Place::separable ? kMostSeparable : kMostPartsInPlace);
    if (fits && is_worth_sharing(term)) {
      found.parts.push_back({term, place});
    } else if (axes(term) == Axis::pair) {
      for (const Expr& operand : node.operands) needed.insert(operand);
    }
  }
}

}  // namespace

std::string_view name_of(Place place) {
  return std::array{
      "uniform", "query", "key", "diagonal", "tile", "separable", "scattered"}[static_cast<int>(
      place)];
}

Place place_of(const Expr& load, const Axes& axes) {
  if (axes(load) != Axis::pair) return static_cast<Place>(axes(load));
  const std::vector<Expr>& indices = node_of(load).operands;
  if (depends_on(load, Variable::score)) return Place::scattered;
  if (std::ranges::count_if(indices, reads_keys) == 1 && follows_keys(indices[key_axis(load)])) {
    return Place::tile;
  }
  return std::ranges::all_of(indices, is_separable) ? Place::separable : Place::scattered;
}

bool is_joint(const Expr& index) { return depends_on(index, Variable::q) && reads_keys(index); }

int key_axis(const Expr& load) {
  const std::vector<Expr>& indices = node_of(load).operands;
  return static_cast<int>(std::ranges::find_if(indices, reads_keys) - indices.begin());
}

std::vector<Expr> ScoreParts::values() const {
  std::vector<Expr> all;
  std::ranges::transform(parts, std::back_inserter(all), &Part::value);
  return all;
}

std::optional<Expr> ScoreParts::tile() const {
  const auto found = std::ranges::find(parts, Place::tile, &Part::place);
  return found == parts.end() ? std::nullopt : std::optional(found->value);
}

ScoreParts parts_of_score(const Expr& score, bool stages_tile) {
  ScoreParts found;
  add_parts(found, {&score, 1}, {}, stages_tile);
  if (cost_of(score, found.values()) > kMostUnrolledCost) return {.parts = {}, .is_bulky = true};
  return found;
}

ScoreParts with_parts_of(ScoreParts parts, const Expr& score, std::span<const Expr> roots) {
  if (parts.is_bulky) return parts;
  ExprSet fixed;
  for (const Expr& term : computed_terms(score, parts.values())) fixed.insert(term);
  for (const Expr& value : parts.values()) fixed.insert(value);
  add_parts(parts, roots, fixed, false);
  return parts;
}

int tile_element_bytes(const Expr& score) {
  const std::optional<Expr> tile = parts_of_score(score, true).tile();
  return tile ? static_cast<int>(size_of(node_of(*tile).storage)) : 0;
}

}  // namespace flashjit::detail
