#pragma once

#include <map>
#include <string>
#include <vector>

#include "cache/key.hpp"
#include "flashjit/inspect.hpp"
#include "runtime/deploy/choices.hpp"

namespace flashjit::detail {

struct Job {
  KernelSource unit;
  std::string arch;
};

/// Every kernel that a plan of `manifest` can ask for, with and without each of `choices`.
std::map<CacheKey, Job> kernels_of(const Manifest& manifest, const std::vector<Choice>& choices);

}  // namespace flashjit::detail
