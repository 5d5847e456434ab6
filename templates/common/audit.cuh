// Checks a distributed call on the device, so that the host need not wait for the other ranks. The
// host includes this file too, and the CPU back end runs it as one thread.
#pragma once

#include "common/problem.cuh"

namespace fj {

// `waiting`: the host waits for the others' notes, as in planning.
enum class CallKind : u32 { waiting, refused, forward, backward };

// What each rank tells the others before a call's messages.
struct Note {
  u64 kind;  // a CallKind
  u64 plan;  // these two are hashes
  u64 values;
};

enum class Finding : u32 { none, given_up, contents, kind, plan, values };

// In host memory. The calls that have begun and not ended are those that a watchdog times.
struct AuditRecord {
  u32 begun;
  u32 ended;
  u32 finding;  // one word, so that the host never reads half of it; the first one stays

  static constexpr u32 word(Finding finding, u32 subject = 0, u64 own = 0, u64 theirs = 0) {
    return static_cast<u32>(finding) | (own & 3) << 4 | (theirs & 3) << 6 | subject << 8;
  }
};

// The parts that are given run. No part of one call depends on another.
struct AuditCall {
  volatile AuditRecord* record;
  bool begins;  // and writes `note` to notes[0]
  Note note;
  Note* notes;  // the rank's own, and then every rank's
  int ranks;    // whose notes are compared

  InputView tensor;  // must equal the contiguous `expected`
  const unsigned char* expected;
  i64 elements;
  int element_bytes;
  int subject;

  bool ends;  // and after a finding fills the results with NaN
  Rows results[3];
  RowExtents extents[3];
};

inline void note_finding(volatile AuditRecord* record, u32 word) {
  if (record->finding == 0) record->finding = word;
}

inline void compare_notes(const AuditCall& call) {
  const Note& own = call.note;
  for (int rank = 0; rank < call.ranks; ++rank) {
    const Note& theirs = call.notes[1 + rank];
    const Finding finding = theirs.kind != own.kind       ? Finding::kind
                            : theirs.plan != own.plan     ? Finding::plan
                            : theirs.values != own.values ? Finding::values
                                                          : Finding::none;
    if (finding == Finding::none) continue;
    note_finding(call.record, AuditRecord::word(finding, rank, own.kind, theirs.kind));
    return;
  }
}

inline void compare_contents(const AuditCall& call, i64 thread, i64 threads) {
  const auto* given = static_cast<const unsigned char*>(call.tensor.data);
  const int width = call.element_bytes;
  int differences = 0;
  for (i64 index = thread; index < call.elements; index += threads) {
    i64 offset = 0;
    i64 rest = index;
    for (int axis = kMaxInputRank - 1; axis >= 0; --axis) {
      if (call.tensor.sizes[axis] == 1) continue;
      offset += rest % call.tensor.sizes[axis] * call.tensor.strides[axis];
      rest /= call.tensor.sizes[axis];
    }
    for (int byte = 0; byte < width; ++byte) {
      differences |= given[offset * width + byte] ^ call.expected[index * width + byte];
    }
  }
  if (differences != 0)
    note_finding(call.record, AuditRecord::word(Finding::contents, call.subject));
}

// All bits set is NaN in every type.
inline void fill_with_nan(const Rows& rows, const RowExtents& extents, i64 thread, i64 threads) {
  const i64 vectors = i64{extents.batch} * extents.rows * extents.heads;
  const int halves = bytes_of(rows.type) / 2;
  for (i64 index = thread; index < vectors; index += threads) {
    const i64 token = index / extents.heads;
    const i64 first = token / extents.rows * rows.batch_stride +
                      token % extents.rows * rows.row_stride +
                      index % extents.heads * rows.head_stride;
    for (int i = 0; i < extents.width * halves; ++i) {
      static_cast<unsigned short*>(rows.data)[first * halves + i] = 0xffff;
    }
  }
}

inline void run_audit(const AuditCall& call, i64 thread, i64 threads) {
  compare_contents(call, thread, threads);
  if (call.ends && call.record->finding != 0) {
    for (int i = 0; i < 3; ++i) fill_with_nan(call.results[i], call.extents[i], thread, threads);
  }
  if (thread != 0) return;
  compare_notes(call);
  if (call.begins) {
    call.notes[0] = call.note;
    call.record->begun = call.record->begun + 1;
  }
  if (call.ends) call.record->ended = call.record->ended + 1;
}

}  // namespace fj
