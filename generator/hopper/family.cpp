// templates/hopper/: TMA, `wgmma` and warps with roles, for sm_90a only.
#include <algorithm>

#include "generator/hopper/rules.hpp"
#include "support/fail.hpp"
#include "templates/hopper/parameters.cuh"

namespace flashjit::detail {
namespace hopper {
namespace {

Algorithm locate(const Config& c) {
  const auto at = [](std::string_view header, std::string_view type) -> Algorithm {
    return {fmt::format("hopper/{}.cuh", header), fmt::format("run_roles<fj::{}>", type)};
  };
  if (c.attends()) {
    const char* const type = c.kind == KernelKind::decode ? "Decode" : "Forward";
    return at(column_groups(c) > 1 ? "forward_wide" : "forward",
              c.gathers_keys() ? "Gathering" : type);
  }
  if (halves_columns(c))
    return at(c.gathers_keys() ? "backward_gathered" : "backward_sliced", "Backward");
  if (c.kind == KernelKind::backward_dq) return at("backward_dq", "BackwardDq");
  if (c.kind == KernelKind::backward_ds) return at("backward_ds", "BackwardDs");
  return at(is_wide(c) ? "backward_wide" : "backward_narrow", "Backward");
}

/// K and V each get a warp if one is free. Small pages need more copies than one can start in time.
/// And a loader's instructions delay the consumers' warps in its quarter of the multiprocessor,
/// for which the others then wait.
int loader_warps(const Config& c) {
  if (!c.attends()) return 1;
  if (c.gathers_keys()) return 2;
  return (c.values_in_keys && front_columns(c) == 0) || assistant_warps(c) == 2 ? 1 : 2;
}

Algorithm algorithm_of(const Config& c, const Geometry& geometry) {
  Algorithm algorithm = locate(c);
  algorithm.parameters = c.attends() ? "HopperForward" : "HopperBackward";
  algorithm.parameter_bytes = c.attends() ? sizeof(fj::HopperForward) : sizeof(fj::HopperBackward);
  Constants& constants = algorithm.constants;
  if (c.keys_outer()) constants.number("kHeldKeyStages", held_key_stages(c));
  constants.number("kSummedColumns", summed_columns(c));
  constants.flag("kInterleavesHeads", c.interleaves_heads());
  constants.number("kScoreGroups", c.gathers_keys() && !c.attends() ? 2 : 1);
  if (halves_columns(c)) constants.flag("kSharesKeySums", geometry.shares_key_sums);
  constants.number("kStepsInFlight", steps_in_flight(c));
  constants.number("kQueueDepth", queue_depth(c));
  constants.number("kLoaderWarps", loader_warps(c));
  constants.number("kFrontColumns", front_columns(c));
  constants.number("kAssistantWarps", assistant_warps(c));
  constants.number("kWideningWarps", column_groups(c) > 1 ? kGroupWarps : assistant_warps(c));
  constants.number("kSurveyWarps", kGroupWarps);
  constants.number("kAssistantRegisters", kAssistantRegisters);
  algorithm.stages_tile = staging_bytes(c) > 0;
  constants.number("kStagingBytes", staging_bytes(c));
  constants.number("kLastStagingWarp", (1 + consumers(c)) * kGroupWarps - 1);
  constants.number("kConsumers", consumers(c));
  constants.number("kConsumerRegisters", consumer_registers(c));
  algorithm.generated_headers["ptx/wgmma_shapes.cuh"] = emit_wgmma_shapes(c);
  return algorithm;
}

KernelConfig configure(const KernelSpec& spec, const Workload& work, const PlanOptions& options) {
  Config c = default_config(spec, work);
  override_table<Settings>(c, c.role(), options.config);
  // Widening V leaves no warp to store the output, and a part of an item would round its share of
  // an input's gradient.
  if (c.types.value != c.types.weight) c.staged_output = 0;
  if (!c.attends() && work.trains) c.relay = 0;
  std::vector<Setting> table = rows_of<Settings>(c);
  if (c.gathers_rows()) {
    for (Setting& row : table) std::ranges::fill(row.allowed, Allowed{});
  }
  if (!fits(c) && halves_columns(c)) {
    fail(
        "config: with {}, the {} kernel has only its default tiles and stages, and needs {} "
        "registers a thread",
        c.gathers_keys() ? "a list for each query" : "heads wider than 256", name_of(c.role()),
        matrix_registers(c) + kAddressRegisters);
  }
  if (!fits(c)) {
    fail(
        "config: the {} kernel would need {} bytes of shared memory and {} registers a thread, "
        "but has {} and {}; choose smaller tiles or fewer stages (in decoding tile_keys is a power "
        "of two; values wider than 256 need tile_queries 64, no relay and no staged_output, as do "
        "lists for each query, whose tile_keys is 32 or 64, and whose backward kernel has no "
        "clear_dq_ahead)",
        name_of(c.role()), shared_bytes(c), matrix_registers(c) + kAddressRegisters,
        kMaxSharedBytes, consumer_registers(c));
  }
  // Items that each walk several heads this wide are soon at different ones, which L2 cannot hold.
  const bool takes_single_heads =
      halves_columns(c) && c.keys_outer() && work.group > 1 && !options.deterministic;
  const Geometry geometry{.tile_queries = c.tile_queries,
                          .tile_keys = c.tile_keys,
                          .section_megabytes = c.section_megabytes,
                          .threads = warpgroups(c) * kGroupThreads,
                          .shared_bytes = shared_bytes(c),
                          .stacked_heads = stacked_heads(c, work),
                          // Two consumers' tiles would no longer line up with those of the keys.
                          .short_first_tile = c.kind == KernelKind::forward &&
                                              c.tile_queries == 3 * kGroupRows && c.masked &&
                                              work.banded,
                          .draws_heads = !c.keys_outer() && c.kind != KernelKind::decode &&
                                         c.relay == 0 && !c.has_lists() && !passes_ds(c, work),
                          .dq_semaphores = consumers(c),
                          .shares_key_sums = c.gathers_keys() || takes_single_heads,
                          .passes_ds = passes_ds(c, work)};
  return {c, geometry, table, algorithm_of(c, geometry), make_launcher(c)};
}

}  // namespace
}  // namespace hopper

extern const Family kHopperFamily{rows_of<hopper::Settings>, hopper::suitability, hopper::fuses,
                                  hopper::configure};

}  // namespace flashjit::detail
