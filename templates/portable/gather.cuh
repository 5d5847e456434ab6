// Copies the keys and values that a query's own list names.
#pragma once

#include "portable/cache_rows.cuh"
#include "portable/steps.cuh"

namespace fj {

// The whole block calls, for step n. `schedule` is the Schedule.
FJ_DEVICE void gather(auto& stage, const auto& p, const Bindings& bindings, auto& schedule, u32 n) {
  Step& step = schedule[n];
  const int column = CacheRows::own_place();
  const ListedKey key = find_key(p.walk, bindings, step, column);
  const CacheRows rows(step.kv_head, key.entry, key.row);
  rows.fetch(stage.k, p.k);
  if (!Config::kValuesInKeys) rows.fetch(stage.values(), p.v);
  GatheredKeys& keys = schedule.gathered[n % (kLead + 1)];
  keys.at[column] = key.position;
  if (thread_index() == 0) keys.attach(step);
}

}  // namespace fj
