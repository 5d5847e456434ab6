// What a kernel tells the host about values that only the device can read. The host includes this
// file too; raise_fault() writes a fault, and runtime/arguments/faults.cpp words it.
#pragma once

namespace fj {

// Of several, the host reports the first in this order, as a wrong value may lead to those after
// it.
enum class FaultKind : int {
  none,
  // subject: the index in cu_seqlens; limit: the tokens; detail: the least that the value may be
  query_boundary,
  key_boundary,
  new_boundary,
  // subject: a request
  length,        // limit: the capacity
  append,        // value: the length; limit: the capacity; detail: the new rows
  left_padding,  // limit: where the request's rows end
  slot,          // limit: the slots
  position,      // limit: the rotary tables' positions
  page,          // limit: the pages; detail: the column of the page table
  // subject and value: two requests; limit: the slot or page; detail: the row that both append to
  shared_slot,
  shared_page,
  // subject: a token of an append by slot mapping
  mapped_slot,    // limit: the slots
  repeated_slot,  // value: a later token; limit: the slot of both
  // subject: a block of queries; detail: the sequence
  block_count,  // limit: the lists' width
  block,        // limit: the blocks of keys
  // subject: a head; value: the bits of a log-sum-exp; detail: its row
  residual,
  previous_residual,
  part_residual,  // limit: the part of a merge
  count,
};

struct Fault {
  FaultKind kind = FaultKind::none;
  int subject = 0;  // never negative
  int value = 0;
  int limit = 0;
  int detail = 0;
};

// A device's faults, in host memory. Each kind has a cell that one store fills, so threads need no
// atomics, which not every bus has, and the latest to write wins.
struct FaultRecord {
  struct alignas(16) Cell {
    int ordinal;  // the subject + 1; 0: no fault
    int value;
    int limit;
    int detail;
  };
  Cell cells[static_cast<int>(FaultKind::count)];
};

}  // namespace fj
