// How a kernel reports a fault. It goes on afterwards, and a later call on the host throws.
#pragma once

#include "common/fault.cuh"
#include "ptx/memory.cuh"

namespace fj {

// Does nothing for FaultKind::none. Any thread may call, and none waits.
FJ_DEVICE void raise_fault(FaultRecord* record, const Fault& fault) {
  if (fault.kind == FaultKind::none) return;
  store_to_host(&record->cells[static_cast<int>(fault.kind)], fault.subject + 1, fault.value,
                fault.limit, fault.detail);
}

}  // namespace fj
