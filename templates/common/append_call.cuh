// What the append kernel is launched with. The host includes this file too.
#pragma once

#include "common/parameters.cuh"

namespace fj {

// The new keys, the new values or the queries, which take the blocks from `first_block` on.
struct AppendPart {
  RowExtents extents;
  Rows source, target;
  Descale descale;
  int first_block;
};

struct AppendCall {
  AppendPart k, v, q;
  int first_checking_block;
  CacheIndex cache;
  Side queries;
  int requests;
  Rotary rotary;
  FaultRecord* faults;
};

}  // namespace fj
