#include "runtime/explain/mask_bindings.hpp"

#include <algorithm>

#include "runtime/arguments/binder.hpp"
#include "support/fail.hpp"
#include "support/text.hpp"

namespace flashjit::detail {
namespace {

template <class Named>
bool has_name(const std::vector<Named>& list, const std::string& name) {
  return std::ranges::count(list, name, &Named::name) != 0;
}

/// Leaves out the bindings that only the score function needs, and refuses those that nothing does.
template <class Binding, class Named>
std::vector<Binding> bindings_of_mask(std::string_view kind, const std::vector<Binding>& given,
                                      const std::vector<Named>& in_variant,
                                      const std::vector<Named>& in_mask) {
  std::vector<Binding> kept;
  for (const Binding& binding : given) {
    if (!has_name(in_variant, binding.name)) {
      fail("the variant has no {} '{}'; it has {}", kind, binding.name,
           in_variant.empty() ? "none" : names_of(in_variant));
    }
    if (has_name(in_mask, binding.name)) kept.push_back(binding);
  }
  return kept;
}

}  // namespace

Analysis analyse_mask(const Variant& variant) {
  const auto [q_block, kv_block] = variant.block_size();
  const Variant plain = Variant{}.layout(variant.layout()).block_size(q_block, kv_block);
  return analyse(plain.full_blocks(variant.full_blocks()).mask(variant.mask()), false, {});
}

MaskBindings::MaskBindings(const Variant& variant, const Analysis& analysis,
                           const TileQuery& query) {
  const auto inputs = bindings_of_mask("input", query.inputs, variant.inputs(), analysis.inputs);
  const auto scalars =
      bindings_of_mask("scalar", query.scalars, variant.scalars(), analysis.scalars);
  for (const Scalar& scalar : analysis.scalars) {
    if (!scalar.fallback() && !has_name(scalars, scalar.name())) unbound.push_back(scalar.name());
  }
  has_scalars = unbound.empty();
  for (const Input& input : analysis.inputs) {
    if (!has_name(inputs, input.name())) unbound.push_back(input.name());
  }
  const Binder binder(analysis, {});
  if (has_scalars) binder.bind_scalars(scalars, values);
  if (unbound.empty()) {
    fj::Problem problem{};
    problem.batch = 1;
    problem.q.rows = static_cast<int>(query.seq_q);
    problem.kv.rows = static_cast<int>(query.seq_k);
    binder.bind_inputs({}, inputs, problem, values);
  }
}

}  // namespace flashjit::detail
