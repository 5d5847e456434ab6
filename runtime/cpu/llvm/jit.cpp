// LLVM's C interface is stable across its releases, and its headers cost nothing to compile.
#include <cstdint>
#include <cstring>
#include <exception>
#include <memory>
#include <mutex>
#include <span>
#include <stdexcept>
#include <string>
#include <type_traits>
#include <vector>

#include <llvm-c/Analysis.h>
#include <llvm-c/Core.h>
#include <llvm-c/IRReader.h>
#include <llvm-c/LLJIT.h>
#include <llvm-c/Target.h>
#include <llvm-c/TargetMachine.h>
#include <llvm-c/Transforms/PassBuilder.h>
#include <llvm/Config/llvm-config.h>

#include "runtime/cpu/llvm/interface.hpp"

namespace flashjit::detail {
namespace {

// The assembly arrives vectorised and unrolled, so little is left to do.
constexpr const char* kPasses = "function(mem2reg,early-cse,loop-mssa(licm),simplifycfg)";

template <class Handle>
using Owned = std::unique_ptr<std::remove_pointer_t<Handle>, void (*)(Handle)>;

std::string take(char* message) {
  const Owned<char*> owned(message, LLVMDisposeMessage);
  return message;
}

void check(LLVMErrorRef error) {
  if (error != nullptr) {
    const Owned<char*> message(LLVMGetErrorMessage(error), LLVMDisposeErrorMessage);
    throw std::runtime_error(message.get());
  }
}

/// For the functions that report a failure through a last argument of type `char**`.
template <class Step>
void check_message(const Step& step) {
  char* message = nullptr;
  const bool failed = step(&message) != 0;
  const std::string text = message != nullptr ? take(message) : "";
  if (failed) throw std::runtime_error(text);
}

class Jit {
 public:
  Jit() {
    if (LLVMInitializeNativeTarget() != 0 || LLVMInitializeNativeAsmPrinter() != 0) {
      throw std::runtime_error("this build of LLVM has no code generator for this processor");
    }
    check(LLVMOrcCreateLLJIT(&jit_, nullptr));
    const char* triple = LLVMOrcLLJITGetTripleString(jit_);
    LLVMTargetRef target = nullptr;
    check_message(
        [&](char** message) { return LLVMGetTargetFromTriple(triple, &target, message); });
    machine_ =
        LLVMCreateTargetMachine(target, triple, processor_.c_str(), features_.c_str(),
                                LLVMCodeGenLevelDefault, LLVMRelocDefault, LLVMCodeModelJITDefault);
    // The code calls libm, and libgcc where the processor cannot convert fp16. A host program need
    // not have either among its global symbols.
    for (const char* library : {"libm.so.6", "libgcc_s.so.1"}) {
      LLVMOrcDefinitionGeneratorRef generator = nullptr;
      check(LLVMOrcCreateDynamicLibrarySearchGeneratorForPath(
          &generator, library, LLVMOrcLLJITGetGlobalPrefix(jit_), nullptr, nullptr));
      LLVMOrcJITDylibAddGenerator(LLVMOrcLLJITGetMainJITDylib(jit_), generator);
    }
  }

  [[nodiscard]] const std::string& processor() const { return processor_; }
  [[nodiscard]] const std::string& features() const { return features_; }

  void compile(const char* assembly, std::span<const char* const> names, void** functions) {
    const std::scoped_lock lock(mutex_);
    const Owned<LLVMContextRef> context(LLVMContextCreate(), LLVMContextDispose);
    const Owned<LLVMModuleRef> module = parse(context.get(), assembly);
    const std::vector<std::string> symbols = make_unique_names(module.get(), names);
    check(LLVMOrcLLJITAddObjectFile(jit_, LLVMOrcLLJITGetMainJITDylib(jit_),
                                    emit_object(module.get())));
    for (std::size_t i = 0; i < symbols.size(); ++i) {
      LLVMOrcExecutorAddress address = 0;
      check(LLVMOrcLLJITLookup(jit_, &address, symbols[i].c_str()));
      functions[i] = reinterpret_cast<void*>(address);  // NOLINT(performance-no-int-to-ptr)
    }
  }

 private:
  Owned<LLVMModuleRef> parse(LLVMContextRef context, const char* assembly) {
    LLVMMemoryBufferRef buffer =
        LLVMCreateMemoryBufferWithMemoryRangeCopy(assembly, std::strlen(assembly), "attention");
    LLVMModuleRef parsed = nullptr;
    check_message(
        [&](char** message) { return LLVMParseIRInContext(context, buffer, &parsed, message); });
    Owned<LLVMModuleRef> module(parsed, LLVMDisposeModule);
    LLVMSetTarget(parsed, LLVMOrcLLJITGetTripleString(jit_));
    LLVMSetDataLayout(parsed, LLVMOrcLLJITGetDataLayoutStr(jit_));
    check_message(
        [&](char** message) { return LLVMVerifyModule(parsed, LLVMReturnStatusAction, message); });
    return module;
  }

  /// All units share one symbol table.
  std::vector<std::string> make_unique_names(LLVMModuleRef module,
                                             std::span<const char* const> names) {
    const std::string prefix = "flashjit_" + std::to_string(num_units_++) + "_";
    std::vector<std::string> symbols;
    for (const char* name : names) {
      LLVMValueRef function = LLVMGetNamedFunction(module, name);
      if (function == nullptr) throw std::runtime_error(std::string("no function named ") + name);
      const std::string& symbol = symbols.emplace_back(prefix + name);
      LLVMSetValueName2(function, symbol.data(), symbol.size());
    }
    return symbols;
  }

  LLVMMemoryBufferRef emit_object(LLVMModuleRef module) {
    const Owned<LLVMPassBuilderOptionsRef> options(LLVMCreatePassBuilderOptions(),
                                                   LLVMDisposePassBuilderOptions);
    check(LLVMRunPasses(module, kPasses, machine_, options.get()));
    LLVMMemoryBufferRef object = nullptr;
    check_message([&](char** message) {
      return LLVMTargetMachineEmitToMemoryBuffer(machine_, module, LLVMObjectFile, message,
                                                 &object);
    });
    return object;
  }

  std::string processor_ = take(LLVMGetHostCPUName());
  std::string features_ = take(LLVMGetHostCPUFeatures());
  LLVMOrcLLJITRef jit_ = nullptr;
  LLVMTargetMachineRef machine_ = nullptr;
  std::uint64_t num_units_ = 0;
  std::mutex mutex_;
};

/// Never destroyed: other threads may still run its code while the process exits.
Jit& jit() {
  static Jit* const instance = new Jit;
  return *instance;
}

const char* keep_message(const std::exception& error) {
  thread_local std::string message;
  message = error.what();
  return message.c_str();
}

const char* compile(const char* assembly, const char* const* names, void** functions,
                    std::size_t count) {
  try {
    jit().compile(assembly, {names, count}, functions);
    return nullptr;
  } catch (const std::exception& error) {
    return keep_message(error);
  }
}

}  // namespace

extern "C" [[gnu::visibility("default")]] const JitInterface* flashjit_open_jit(
    const char** problem) {
  try {
    static const JitInterface interface{JitInterface::kVersion, LLVM_VERSION_STRING,
                                        jit().processor().c_str(), jit().features().c_str(),
                                        compile};
    return &interface;
  } catch (const std::exception& error) {
    *problem = keep_message(error);
    return nullptr;
  }
}

}  // namespace flashjit::detail
