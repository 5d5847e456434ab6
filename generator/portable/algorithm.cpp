// The portable family's part of a kernel's source.
#include "generator/portable/rules.hpp"

#include "support/fork.hpp"

namespace flashjit::detail {
namespace portable {
namespace {

Algorithm locate(const KernelConfig& c) {
  if (c.attends()) return {"portable/forward.cuh", "run_steps<fj::Forward>"};
  if (c.keys_outer()) return {"portable/backward.cuh", "run_steps<fj::Backward>"};
  return {"portable/backward_dq.cuh", "run_steps<fj::BackwardDq>"};
}

}  // namespace

Algorithm Templates::algorithm(const KernelConfig& c) const {
  Algorithm algorithm = locate(c);
  Constants& constants = algorithm.constants;
  constants.flag("kTf32", c.tf32);
  constants.number("kWarps", c.warps);
  constants.number("kRowGroups", row_groups(c));
  constants.number("kColumnGroups", c.column_groups);
  if (c.keys_outer()) {
    constants.flag("kExchangesScores", exchanges_scores(c));
    constants.number("kDqRowGroups", dq_division(c).row_groups);
    constants.number("kDqColumnGroups", dq_division(c).column_groups);
  }
  return algorithm;
}

}  // namespace portable

const Family& portable_family() {
  return once([] { return portable::Templates(); });
}

}  // namespace flashjit::detail
