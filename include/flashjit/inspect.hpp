#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <string_view>
#include <vector>

#include "flashjit/plan.hpp"

/// What the generator makes of a variant. None of it needs a GPU.
namespace flashjit {

/// One CUDA translation unit.
struct KernelSource {
  std::string name;  ///< `forward`, `backward`, `backward_dq`, `backward_ds` or `rows`
  /// The emitted text: configuration, the variant's functions and the entry points.
  std::string source;
  /// Everything that it includes, by the name in the directive.
  std::map<std::string, std::string> headers;
  /// The chosen configuration, under the names that PlanOptions::config takes.
  std::map<std::string, int> config;
  int threads = 0;
  int shared_bytes = 0;
};

/// The units that a plan with these arguments would compile for `arch`, such as "sm_90a".
FLASHJIT_API std::vector<KernelSource> emit(const Variant& variant, const Shape& shape,
                                            const PlanOptions& options, std::string_view arch);

}  // namespace flashjit
