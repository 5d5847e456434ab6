#pragma once

#include <string>

namespace flashjit::detail {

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

}  // namespace flashjit::detail
