#pragma once

#include <string>

#include "templates/common/fault.cuh"

/// The host's side of the faults that a kernel or a check finds in a call's values.
namespace flashjit::detail {

/// Names the cause, the request or entry, and the value.
std::string describe(const fj::Fault& fault);

/// Throws InvalidArgument, unless the kind is `none`.
void refuse(const fj::Fault& fault);

/// Throws InvalidArgument if a kernel has written to `record`, which it then clears. Kernels may
/// still be running, and other threads may call at once.
void report_faults(fj::FaultRecord& record);

}  // namespace flashjit::detail
