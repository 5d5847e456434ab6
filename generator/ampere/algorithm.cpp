// The portable family's part of a kernel's source.
#include "generator/ampere/rules.hpp"

#include "support/fork.hpp"

namespace flashjit::detail {
namespace ampere {
namespace {

Algorithm locate(const KernelConfig& c) {
  if (c.attends()) return {"ampere/forward.cuh", "run_steps<fj::Forward>"};
  if (c.keys_outer()) return {"ampere/backward.cuh", "run_steps<fj::Backward>"};
  return {"ampere/backward_dq.cuh", "run_steps<fj::BackwardDq>"};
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

}  // namespace ampere

const Family& portable_family() {
  return once([] { return ampere::Templates(); });
}

}  // namespace flashjit::detail
