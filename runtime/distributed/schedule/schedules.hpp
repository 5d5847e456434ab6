#pragma once

#include <span>
#include <string_view>

#include "runtime/distributed/schedule/assignment.hpp"

namespace flashjit::distributed::detail {

/// All that is particular to one schedule.
struct ScheduleRules {
  Schedule schedule;
  std::string_view name;
  /// Rank r of P holds chunks r and 2P - 1 - r, which changes the order of the tokens.
  bool folds_tokens;
  Assignment (*assign)(const Problem& problem, Pass pass);
};

/// All but `automatic`, which among equally fast ones takes the first.
std::span<const ScheduleRules> schedules();
const ScheduleRules& rules_of(Schedule schedule);

}  // namespace flashjit::distributed::detail
