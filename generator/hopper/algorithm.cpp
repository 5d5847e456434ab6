// Hopper's part of a kernel's source.
#include <fmt/core.h>

#include "generator/hopper/rules.hpp"

#include "support/fork.hpp"

namespace flashjit::detail {
namespace hopper {
namespace {

Algorithm located(std::string_view header, std::string_view type) {
  return {fmt::format("hopper/{}.cuh", header), fmt::format("run_roles<fj::{}>", type)};
}

Algorithm locate(const KernelConfig& c) {
  if (c.kind == KernelKind::forward) return located("forward", "Forward");
  if (c.kind == KernelKind::decode) return located("forward", "Decode");
  if (c.kind == KernelKind::backward_dq) return located("backward_dq", "BackwardDq");
  return located(is_wide(c) ? "backward_wide" : "backward_narrow", "Backward");
}

}  // namespace

Algorithm Templates::algorithm(const KernelConfig& c) const {
  Algorithm algorithm = locate(c);
  Constants& constants = algorithm.constants;
  if (c.attends()) {
    constants.flag("kStagedOutput", c.staged_output != 0);
    constants.flag("kSkipBlindWarps", c.skip_blind_warps != 0);
    constants.flag("kEarlyWeights", c.early_weights != 0 && c.guess_peaks != 0);
  }
  if (c.keys_outer()) {
    constants.flag("kSumsRawDq", c.resources.sums_raw_dq);
    constants.flag("kClearsDq", c.resources.clears_dq);
  }
  constants.flag("kHeadsInTurn", c.heads_in_turn());
  constants.flag("kRelay", c.relay != 0);
  constants.number("kValueStages", c.value_stages);
  constants.number("kItemStages", c.item_stages);
  if (c.keys_outer()) constants.number("kHeldKeyStages", held_key_stages(c));
  constants.number("kStepsInFlight", steps_in_flight(c));
  constants.number("kQueueDepth", queue_depth(c));
  constants.number("kLoaderWarps", c.kind == KernelKind::decode && !c.values_in_keys ? 2 : 1);
  constants.number("kAssistantWarps", assistant_warps(c));
  constants.number("kAssistantRegisters", kAssistantRegisters);
  constants.number("kConsumers", consumers(c));
  constants.number("kConsumerRegisters", consumer_registers(c));
  constants.number("kProducerRegisters", c.producer_registers);
  algorithm.generated_headers["ptx/wgmma_shapes.cuh"] = emit_wgmma_shapes(c);
  return algorithm;
}

}  // namespace hopper

const Family& hopper_family() {
  return once([] { return hopper::Templates(); });
}

}  // namespace flashjit::detail
