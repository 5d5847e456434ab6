#pragma once

#include <span>
#include <string>

namespace flashjit::detail {

struct JitInterface;

/// What became of the search for the module that holds LLVM.
struct CpuModuleStatus {
  bool available = false;
  std::string llvm_version;  ///< these three if available
  std::string path;
  std::string target;   ///< the processor that code is compiled for, such as "znver3"
  std::string problem;  ///< otherwise: why not, and how to mend it
};

/// Loads the module if it can. A missing or broken one is reported, not thrown.
CpuModuleStatus cpu_module_status();

struct CpuModule {
  CpuModuleStatus status;
  const JitInterface* jit = nullptr;  ///< null unless available
};

/// Loads the module of the first of `folders` that has one.
CpuModule load_cpu_module(std::span<const std::string> folders);

/// The process's compiler, loaded on first use. Throws PlatformError if there is none.
const JitInterface& host_jit();

}  // namespace flashjit::detail
