#pragma once

#include <string>

#include "flashjit/distributed_schedule.hpp"

/// Pictures of a simulated schedule: for each rank, a lane of kernels and a lane of messages.
namespace flashjit::cli {

std::string timeline_svg(const distributed::Simulation& simulation, int ranks);
/// In the Trace Event format, which Perfetto and chrome://tracing open.
std::string timeline_trace(const distributed::Simulation& simulation, int ranks);

}  // namespace flashjit::cli
