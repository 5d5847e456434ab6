#pragma once

#include <span>
#include <string_view>

#include "runtime/distributed/schedule/assignment.hpp"

namespace flashjit::distributed::detail {

/// How the tokens are dealt out.
enum class Order : std::uint8_t {
  kept,
  folded,   ///< rank r of P holds chunks r and 2P - 1 - r
  by_mask,  ///< as a Sharding says
};

/// All that is particular to one schedule.
struct ScheduleRules {
  Schedule schedule;
  std::string_view name;
  Order order;
  Assignment (*assign)(const Problem& problem, Pass pass);
};

/// All but `automatic`, which among equally fast ones takes the first.
std::span<const ScheduleRules> schedules();
const ScheduleRules& rules_of(Schedule schedule);

/// The blocks of the problem's schedule, divided by heads within each team.
Assignment assign(const Problem& problem, Pass pass);

}  // namespace flashjit::distributed::detail
