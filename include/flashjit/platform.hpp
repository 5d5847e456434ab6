#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "flashjit/inspect.hpp"

/// The machine that flashjit runs on. None of it needs a GPU. A `cache_dir` is as in EngineOptions.
namespace flashjit {

/// The state of one thing that flashjit can use.
struct Finding {
  std::string component;  ///< `driver`, `gpu` (one for each), `nvrtc`, `nccl`, `llvm` or `cache`
  bool usable = false;
  std::string detail;  ///< what was found; if not usable, why not and how to mend it
};

/// Tries every component, NVRTC with a trial compile. What is missing is reported, not thrown.
FLASHJIT_API std::vector<Finding> diagnose(const std::string& cache_dir = {});

struct CompiledKernel {
  std::string cubin;
  std::string compiler;  ///< such as "NVRTC 13.0"
  std::string log;       ///< the compiler's warnings and the assembler's report
  int registers = 0;     ///< for each thread at launch; the most of any entry point
  int spill_bytes = 0;   ///< of spill stores; the most of any function
  double seconds = 0;    ///< that this call took
  bool cached = false;
};

/// Compiles `unit` for `arch`, such as "sm_90a", through the cache that engines use.
FLASHJIT_API CompiledKernel compile(const KernelSource& unit, std::string_view arch,
                                    const std::string& cache_dir = {});

}  // namespace flashjit
