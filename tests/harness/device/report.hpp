// The text of a fault or a deadlock.
#pragma once

#include <span>
#include <string>
#include <vector>

#include "device/scheduler.hpp"

namespace fj::harness {

/// Return addresses, innermost first.
using Trace = std::vector<void*>;

Trace capture_trace();

std::string describe_fault(const Launch& launch, const Thread& thread, const char* what,
                           const Trace& trace);
std::string describe_deadlock(const Launch& launch, std::span<Block> blocks,
                              Trace (*trace_of)(Thread&));

}  // namespace fj::harness
