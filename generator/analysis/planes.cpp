#include "generator/analysis/planes.hpp"

#include <algorithm>

namespace flashjit::detail {

Distinction::Distinction(const Analysis& analysis, Variable variable) {
  for (const Expr& term : topological_order({&analysis.tiles.residual, 1})) {
    const Node& node = node_of(term);
    for (int i = 0; i < std::ssize(node.operands); ++i) {
      if (!same(node.operands[i], detail::variable(variable))) continue;
      if (node.op == Op::load) axes_.push_back({analysis.input_index(node.name), i});
      is_certain_ |= node.op != Op::load;
    }
  }
}

bool Distinction::holds_for(const fj::InputView* inputs) const {
  return is_certain_ || std::ranges::any_of(axes_, [&](const IndexedAxis& at) {
           return inputs[at.input].strides[at.axis] != 0;
         });
}

Band band_of_planes(const Analysis& analysis) {
  // Packed sequences have cells of their own.
  const bool shares_batch = analysis.variant.layout() != Layout::thd &&
                            !Distinction(analysis, Variable::batch).is_certain();
  const bool shares_heads = !Distinction(analysis, Variable::head).is_certain();
  const UseSet shared =
      (shares_batch ? use_of(Variable::batch) : 0) | (shares_heads ? use_of(Variable::head) : 0);
  Band band;
  for (const auto limit : {&Band::q_min, &Band::q_max, &Band::kv_min, &Band::kv_max,
                           &Band::diagonal_min, &Band::diagonal_max}) {
    if (!depends_on(analysis.tiles.band.*limit, shared)) band.*limit = analysis.tiles.band.*limit;
  }
  return band;
}

}  // namespace flashjit::detail
