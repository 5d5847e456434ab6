// templates/portable/: `cp.async`, `ldmatrix` and `mma.sync`, for sm_80 and all since.
#include <algorithm>

#include "generator/launcher.hpp"
#include "generator/portable/rules.hpp"
#include "support/fail.hpp"

namespace flashjit::detail {
namespace portable {
namespace {

Algorithm algorithm_of(const Config& c) {
  Algorithm algorithm{"portable/backward_dq.cuh", "run_steps<fj::BackwardDq>"};
  if (c.gathers_keys()) algorithm = {"portable/backward_gathered.cuh", "run_steps<fj::Backward>"};
  if (c.attends()) algorithm = {"portable/forward.cuh", "run_steps<fj::Forward>"};
  if (c.keys_outer()) algorithm = {"portable/backward.cuh", "run_steps<fj::Backward>"};
  algorithm.parameters = c.attends() ? "ForwardParameters" : "BackwardParameters";
  algorithm.parameter_bytes =
      c.attends() ? sizeof(fj::ForwardParameters) : sizeof(fj::BackwardParameters);
  Constants& constants = algorithm.constants;
  constants.number("kLastStagingWarp", 0);
  constants.number("kSurveyWarps", std::min<int>(c.warps, 4));
  constants.flag("kTf32", c.tf32);
  constants.number("kRowGroups", row_groups(c));
  if (c.keys_outer()) {
    constants.flag("kExchangesScores", exchanges_scores(c));
    constants.number("kDqRowGroups", dq_division(c).row_groups);
    constants.number("kDqColumnGroups", dq_division(c).column_groups);
  }
  return algorithm;
}

bool fuses(const KernelSpec& spec, const Workload& /*work*/, const PlanOptions& options) {
  if (spec.gathers_queries) return false;
  return options.backward_form == BackwardForm::fused || !options.deterministic;
}

KernelConfig configure(const KernelSpec& spec, const Workload& work, const PlanOptions& options) {
  Config c = default_config(spec, work);
  override_table<Settings>(c, c.role(), options.config);
  if (c.kind == KernelKind::forward && c.gathers_keys()) {
    // It is no setting here, so it must follow from those and not from the shape.
    c.score_groups = std::max(c.warps * kMTileRows / c.tile_queries / c.column_groups, 1);
  }
  const std::vector<Setting> table = rows_of<Settings>(c);
  if (const std::string reason = obstacle(c, kAddressRegisters); !reason.empty()) {
    fail("config: the {} kernel {}; choose other tiles, warps, blocks or stages", name_of(c.role()),
         reason);
  }
  const Geometry geometry{.tile_queries = c.tile_queries,
                          .tile_keys = c.tile_keys,
                          .section_megabytes = c.section_megabytes,
                          .threads = c.warps * kWarpThreads,
                          .shared_bytes = shared_bytes(c),
                          .blocks_per_multiprocessor = c.blocks,
                          .shares_key_sums = c.gathers_keys()};
  return {c, geometry, table, algorithm_of(c), std::make_shared<Launcher>()};
}

}  // namespace
}  // namespace portable

extern const Family kPortableFamily{rows_of<portable::Settings>, nullptr, portable::fuses,
                                    portable::configure};

}  // namespace flashjit::detail
