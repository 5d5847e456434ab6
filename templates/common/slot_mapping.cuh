// An append that names the row of each token. The host includes this file too.
#pragma once

#include "common/divisor.cuh"
#include "common/fault.cuh"

namespace fj {

// Slot s is row s % page_rows of page s / page_rows.
struct SlotMapping {
  const void* data;
  bool is_64_bit;
  int tokens;
  int slots;  // in the cache
  Divisor page_rows;

  // Negative for a token that is skipped, or that does not exist.
  [[nodiscard]] constexpr int slot_of(int token) const {
    if (token < 0 || token >= tokens) return -1;
    if (!is_64_bit) return static_cast<const int*>(data)[token];
    constexpr int kMost = 0x7fffffff;
    const i64 slot = static_cast<const long*>(data)[token];  // NOLINT(google-runtime-int): int64_t
    return slot < 0 ? -1 : slot > kMost ? kMost : static_cast<int>(slot);
  }

  [[nodiscard]] constexpr Fault fault_of(int token, int slot) const {
    if (slot < slots) return {};
    return {FaultKind::mapped_slot, token, slot, slots};
  }
};

// The parts' sources are [token][head], and their targets [page][row][head]. `v` may be absent.
struct SlotAppendCall {
  AppendPart k, v;
  SlotMapping mapping;
  bool allows_repeats;
  int first_checking_block;
  FaultRecord* faults;
};

}  // namespace fj
