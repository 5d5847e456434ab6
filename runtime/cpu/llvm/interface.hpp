#pragma once

#include <cstddef>

/// All that passes between the library and the module that holds LLVM. It is plain C, so the two
/// need not share a C++ runtime.
namespace flashjit::detail {

struct JitInterface {
  static constexpr int kVersion = 1;

  int version;
  const char* llvm_version;
  const char* processor;
  const char* features;  ///< as LLVM spells them: "+avx2,-avx512f,..."
  /// Compiles LLVM assembly for this processor and finds `count` of its functions, which stay valid
  /// until the process ends. Returns null, or a message that lasts until the thread's next call.
  const char* (*compile)(const char* assembly, const char* const* names, void** functions,
                         std::size_t count);
};

/// The module's one export. If LLVM cannot start, it returns null and sets `problem`.
using OpenJit = const JitInterface*(const char** problem);
inline constexpr const char* kOpenJitSymbol = "flashjit_open_jit";

}  // namespace flashjit::detail
