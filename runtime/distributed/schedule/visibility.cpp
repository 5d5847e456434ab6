#include "runtime/distributed/schedule/visibility.hpp"

#include <algorithm>

#include "generator/analysis/interpreter.hpp"
#include "runtime/arguments/binder.hpp"
#include "support/fail.hpp"

namespace flashjit::distributed::detail {
namespace {

/// The mask for sequences whose queries are their keys, in which kv_len - q_len cancels.
Expr for_self_attention(const Expr& mask) {
  ExprMap<Expr> rebuilt;
  for (const Expr& expr : topological_order({&mask, 1})) {
    Node node = node_of(expr);
    if (node.op == Op::variable && node.variable == Variable::kv_len)
      node.variable = Variable::q_len;
    for (Expr& operand : node.operands) operand = rebuilt.at(operand);
    rebuilt.emplace(expr, intern(std::move(node)));
  }
  return rebuilt.at(mask);
}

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

}  // namespace

Block Visibility::trim(Block block) const {
  block.q = block.q.within(q);
  block.kv = block.kv.within(kv);
  if (block.empty() || diagonals.empty()) return {};
  block.kv = block.kv.within({block.q.begin + diagonals.begin, block.q.end - 1 + diagonals.end});
  block.q = block.q.within({block.kv.begin - diagonals.end + 1, block.kv.end - diagonals.begin});
  if (block.empty() || (may_see && !may_see(block.q, block.kv))) return {};
  return block;
}

std::int64_t Visibility::pairs(const Block& block) const {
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

Visibility visibility_of(const Variant& variant, const Shape& shape,
                         std::span<const ScalarBinding> scalars) {
  const bool packed = variant.layout() == Layout::thd;
  const Variant mask_only = variant.score(variable(Variable::score))
                                .mask(packed ? for_self_attention(variant.mask()) : variant.mask());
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
