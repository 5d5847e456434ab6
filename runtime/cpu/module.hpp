#pragma once

#include <span>
#include <string>

#include "runtime/cpu/llvm/interface.hpp"

namespace flashjit::detail {

/// What became of the search for the module that holds LLVM.
struct CpuModule {
  const JitInterface* jit = nullptr;
  std::string path{};
  std::string problem{};  ///< if `jit` is null: why, and how to mend it
};

/// The process's, loaded on first use. A missing or broken one is reported, not thrown.
const CpuModule& cpu_module();

/// Loads the module of the first of `folders` that has one.
CpuModule load_cpu_module(std::span<const std::string> folders);

/// The process's compiler. Throws PlatformError if there is none.
const JitInterface& host_jit();

}  // namespace flashjit::detail
