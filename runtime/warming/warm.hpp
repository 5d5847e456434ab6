#pragma once

#include <map>
#include <string>
#include <vector>

#include "cache/key.hpp"
#include "cache/store.hpp"
#include "flashjit/inspect.hpp"
#include "runtime/tuning/choices.hpp"

namespace flashjit::detail {

struct Job {
  KernelSource unit;
  std::string arch;
};

/// The manifest of all that has been warmed into `store`.
std::string warmed_path(const Store& store);

/// Empty if there is none. Throws PlatformError, saying what to do, if it is damaged.
Manifest read_warmed(const Store& store);

/// Every kernel that a plan of `manifest` can ask for, with and without each of `choices`.
std::map<CacheKey, Job> kernels_of(const Manifest& manifest, const std::vector<Choice>& choices);

}  // namespace flashjit::detail
