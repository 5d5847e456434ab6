#pragma once

#include "runtime/cpu/rows.hpp"

/// KV caches, by the rules of fj::CacheIndex: no index leads outside the cache.
namespace flashjit::detail::cpu {

/// The keys that a request attends to, the appended ones included.
SequenceSide cached_keys(const fj::CacheIndex& cache, int request);

/// Reads `rows` of one of a request's heads from the cache's K or V.
void read_cached(const RowAccess& access, const fj::CacheIndex& cache, const fj::Rows& tensor,
                 int request, Extent rows, int head, int width, Matrix target);

/// Writes the call's new rows to its cache, and with a rotary embedding its rotated queries to
/// `rotated_q`. The cu_seqlens must have been checked.
void append(const RowAccess& access, const DecodeCall& call, int head_dim, int value_dim,
            const fj::Rows& rotated_q);

/// Writes one vector of new rows to its token's slot, which must have been checked.
void append_to_slot(const RowAccess& access, const fj::AppendPart& part,
                    const fj::SlotMapping& mapping, RowIndex from);

}  // namespace flashjit::detail::cpu
