#include "generator/analysis/planes.hpp"

#include "generator/expr/node.hpp"

namespace flashjit::detail {

MaskPlanes::MaskPlanes(const Analysis& analysis)
    : per_batch(analysis.variant.layout() != Layout::thd &&
                depends_on(analysis.tiles.residual, Variable::batch)),
      per_head(depends_on(analysis.tiles.residual, Variable::head)) {
  const bool shares_batch = !per_batch && analysis.variant.layout() != Layout::thd;
  const UseSet shared =
      (shares_batch ? use_of(Variable::batch) : 0) | (per_head ? 0 : use_of(Variable::head));
  for (const auto limit : {&Band::q_min, &Band::q_max, &Band::kv_min, &Band::kv_max,
                           &Band::diagonal_min, &Band::diagonal_max}) {
    if (!depends_on(analysis.tiles.band.*limit, shared)) band.*limit = analysis.tiles.band.*limit;
  }
}

}  // namespace flashjit::detail
