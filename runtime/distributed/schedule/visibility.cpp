#include "runtime/distributed/schedule/visibility.hpp"

#include <algorithm>
#include <cmath>

#include "generator/analysis/interpreter.hpp"
#include "runtime/arguments/binder.hpp"
#include "runtime/distributed/schedule/survey.hpp"
#include "support/fail.hpp"

namespace flashjit::distributed::detail {
namespace {

/// The mask's scalars, if each has a value.
std::optional<Bindings> bind_mask_scalars(const Variant& variant, const Analysis& mask,
                                          std::span<const ScalarBinding> given) {
  const std::vector<Scalar> all = variant.scalars();
  std::vector<ScalarBinding> used;
  for (const ScalarBinding& binding : given) {
    if (std::ranges::count(all, binding.name, &Scalar::name) == 0) {
      fail("scalars: the variant has no scalar '{}'", binding.name);
    }
    if (std::ranges::count(mask.scalars, binding.name, &Scalar::name) > 0) used.push_back(binding);
  }
  for (const Scalar& scalar : mask.scalars) {
    if (!scalar.fallback() && std::ranges::count(used, scalar.name(), &ScalarBinding::name) == 0) {
      return std::nullopt;
    }
  }
  Bindings bindings{};
  Binder(mask, {}).bind_scalars(used, bindings);
  return bindings;
}

/// Evaluates the limits of a band that read nothing in `unknown`, and leaves the others open.
class BandReader {
 public:
  BandReader(const Analysis& analysis, const Environment& environment, UseSet unknown)
      : analysis_(analysis), environment_(environment), unknown_(unknown) {}

  Extent between(const Expr& least, const Expr& greatest) {
    return {limit(least, -Visibility::kOpen), limit(greatest, Visibility::kOpen) + 1};
  }
  [[nodiscard]] bool exact() const { return exact_; }

 private:
  int limit(const Expr& expr, int open) {
    if (depends_on(expr, unknown_)) {
      exact_ = false;
      return open;
    }
    return static_cast<int>(Interpreter(analysis_, {&expr, 1}).run(environment_)[0].integer);
  }

  const Analysis& analysis_;
  Environment environment_;
  UseSet unknown_;
  bool exact_ = true;
};

/// 0 + 1 + ... + n, and 0 for a negative n.
std::int64_t triangle(std::int64_t n) { return n > 0 ? n * (n + 1) / 2 : 0; }

Block inside_band(const Visibility& band, Block block) {
  const Extent diagonals = band.diagonals;
  block.q = block.q.within(band.q);
  block.kv = block.kv.within(band.kv);
  if (block.empty() || diagonals.empty()) return {};
  block.kv = block.kv.within({block.q.begin + diagonals.begin, block.q.end - 1 + diagonals.end});
  block.q = block.q.within({block.kv.begin - diagonals.end + 1, block.kv.end - diagonals.begin});
  return block.empty() ? Block{} : block;
}

std::int64_t pairs_between(Extent diagonals, const Block& block) {
  const auto below = [&](int diagonal) {
    // Each query has one key more below the diagonal than the one before, from none up to all.
    const std::int64_t last = std::int64_t{block.q.end} - 1 + diagonal - block.kv.begin;
    const auto rising = [&](std::int64_t top) {
      return triangle(top) - triangle(top - block.q.size());
    };
    return rising(last) - rising(last - block.kv.size());
  };
  return below(diagonals.end) - below(diagonals.begin);
}

/// Visits what the survey leaves of the block, with the density of its row.
template <class Visit>
void for_each_part(const Visibility& visibility, const Block& block, const Visit& visit) {
  const Survey& survey = *visibility.survey;
  if (block.empty()) return;
  for (int index = block.q.begin / survey.cell; index * survey.cell < block.q.end; ++index) {
    const Survey::Row& row = survey.rows[index];
    const Extent q = block.q.within(Extent{0, survey.cell}.shifted(index * survey.cell));
    for (const Extent kv : row.keys) {
      const Block part = inside_band(visibility, {q, kv.within(block.kv), block.heads});
      if (!part.empty()) visit(part, row.density);
    }
  }
}

}  // namespace

Block Visibility::trim(Block block) const {
  block = inside_band(*this, block);
  if (!survey) return block.empty() || (may_see && !may_see(block.q, block.kv)) ? Block{} : block;
  Block hull;
  for_each_part(*this, block, [&](const Block& part, double /*density*/) {
    hull = hull.empty() ? part : Block{hull.q.hull(part.q), hull.kv.hull(part.kv), part.heads};
  });
  return hull;
}

std::int64_t Visibility::pairs(const Block& block) const {
  if (!survey) return pairs_between(diagonals, block);
  double pairs = 0;
  for_each_part(*this, block, [&](const Block& part, double density) {
    pairs += density * static_cast<double>(pairs_between(diagonals, part));
  });
  return std::llround(pairs);
}

std::vector<Extent> Visibility::keys_of(Extent queries) const {
  std::vector<Extent> keys;
  for_each_part(*this, {queries, {0, kOpen}, {0, 1}}, [&](const Block& part, double /*density*/) {
    if (keys.empty() || keys.back().end < part.kv.begin || part.kv.end < keys.back().begin) {
      keys.push_back(part.kv);
    }
    keys.back() = keys.back().hull(part.kv);
  });
  return united(std::move(keys));
}

Expr renamed(const Expr& root, Variable from, Variable to) {
  ExprMap<Expr> rebuilt;
  for (const Expr& expr : topological_order({&root, 1})) {
    Node node = node_of(expr);
    if (node.op == Op::variable && node.variable == from) node.variable = to;
    for (Expr& operand : node.operands) operand = rebuilt.at(operand);
    rebuilt.emplace(expr, intern(std::move(node)));
  }
  return rebuilt.at(root);
}

Visibility visibility_of(const Variant& variant, const Shape& shape,
                         std::span<const ScalarBinding> scalars) {
  const bool packed = variant.layout() == Layout::thd;
  // A packed sequence's queries are its keys, so kv_len - q_len cancels.
  const Expr mask =
      packed ? renamed(variant.mask(), Variable::kv_len, Variable::q_len) : variant.mask();
  const Variant mask_only = variant.score(variable(Variable::score)).mask(mask);
  const Analysis analysis = analyse(mask_only, false, {});
  const std::optional<Bindings> bindings = bind_mask_scalars(variant, analysis, scalars);
  const Sequence sequence{.q_len = static_cast<int>(shape.seq_q),
                          .kv_len = static_cast<int>(shape.seq_k)};

  UseSet unknown = kUsesInput | use_of(Variable::batch) | use_of(Variable::head);
  if (!bindings) unknown |= kUsesScalar;
  if (packed) {
    unknown |= use_of(Variable::q_len) | use_of(Variable::q_start) | use_of(Variable::kv_start);
  }
  const Bindings* values = bindings ? &*bindings : nullptr;
  BandReader reader(analysis, {.bindings = values, .sequence = sequence}, unknown);
  const Band& band = analysis.tiles.band;

  Visibility visibility;
  for (std::size_t i = 0; bindings && i < analysis.scalars.size(); ++i) {
    visibility.assumed.emplace_back(analysis.scalars[i].name(), bindings->scalars[i]);
  }
  visibility.diagonals = reader.between(band.diagonal_min, band.diagonal_max);
  // Where packed sequences start is known on the device only, but kv - q does not depend on it.
  if (packed) return visibility;
  visibility.q = reader.between(band.q_min, band.q_max);
  visibility.kv = reader.between(band.kv_min, band.kv_max);
  if (analysis.has_residual() || !reader.exact()) {
    visibility.may_see = [classifier = ConservativeClassifier(analysis, values), sequence](
                             Extent q, Extent kv) mutable {
      return classifier.classify(sequence, {q.begin, q.end - 1, kv.begin, kv.end - 1}) !=
             Verdict::empty;
    };
  }
  return visibility;
}

}  // namespace flashjit::distributed::detail
