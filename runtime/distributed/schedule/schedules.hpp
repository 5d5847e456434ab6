#pragma once

#include <span>
#include <string_view>

#include "runtime/distributed/schedule/assignment.hpp"

namespace flashjit::detail::spreading {

/// All that is particular to one schedule.
struct ScheduleRules {
  distributed::Schedule schedule;
  std::string_view name;
  /// Rank r of P holds chunks r and 2P - 1 - r, which changes the order of the tokens.
  bool folds_tokens;
  Assignment (*assign)(const SpreadProblem& problem, distributed::Pass pass);
};

/// All but `automatic`, which among equally fast ones takes the first.
std::span<const ScheduleRules> schedules();
const ScheduleRules& rules_of(distributed::Schedule schedule);

}  // namespace flashjit::detail::spreading
