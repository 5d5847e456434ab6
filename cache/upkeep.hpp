#pragma once

#include <cstdint>
#include <vector>

#include "cache/store.hpp"
#include "flashjit/cache.hpp"

namespace flashjit::detail {

/// In bytes, from FLASHJIT_CACHE_LIMIT. Throws InvalidArgument if that is no size.
std::int64_t cache_limit();

std::vector<CachedKernel> inspect_kernels(const Store& store);

}  // namespace flashjit::detail
