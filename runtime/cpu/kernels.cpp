#include "runtime/cpu/kernels.hpp"

#include <map>
#include <mutex>
#include <string>
#include <string_view>
#include <vector>

#include "runtime/cpu/codegen/units.hpp"
#include "runtime/cpu/llvm/interface.hpp"
#include "runtime/cpu/module.hpp"
#include "support/fail.hpp"
#include "support/fork.hpp"

namespace flashjit::detail::cpu {
namespace {

/// Compiled functions by name.
class Unit {
 public:
  explicit Unit(const Assembler& assembler) {
    std::vector<const char*> names;
    for (const std::string& name : assembler.function_names()) names.push_back(name.c_str());
    std::vector<void*> addresses(names.size());
    const char* problem =
        host_jit().compile(assembler.text().c_str(), names.data(), addresses.data(), names.size());
    if (problem != nullptr) fail<PlatformError>("LLVM failed to compile a kernel: {}", problem);
    for (std::size_t i = 0; i < names.size(); ++i) functions_[names[i]] = addresses[i];
  }

  /// Null if there is no such function.
  template <class Function>
  void find(const std::string& name, Function*& function) const {
    const auto found = functions_.find(name);
    function = found != functions_.end() ? reinterpret_cast<Function*>(found->second) : nullptr;
  }

 private:
  std::map<std::string, void*> functions_;
};

/// `key` must decide what `write` writes.
template <class Write>
const Unit& compile_once(const std::string& key, const Write& write, CompileCounts& counts) {
  // It also keeps a fork from catching LLVM with its own locks held.
  static Mutex mutex;
  auto& units = once([] { return std::map<std::string, Unit>(); });
  const std::scoped_lock lock(mutex);
  if (const auto found = units.find(key); found != units.end()) {
    ++counts.reused;
    return found->second;
  }
  const Unit& unit = units.try_emplace(key, write()).first->second;
  ++counts.compiled;
  return unit;
}

}  // namespace

int host_lanes() {
  const std::string features = std::string(host_jit().features) + ",";
  if (features.find("+avx512f,") != std::string::npos) return 16;
  return features.find("+avx,") != std::string::npos ? 8 : 4;
}

TileKernels tile_kernels(int lanes, CompileCounts& counts) {
  Assembler assembler;
  const auto write = [&]() -> const Assembler& {
    write_multiply(assembler, lanes);
    write_softmax(assembler, lanes);
    write_movement(assembler);
    return assembler;
  };
  const Unit& unit = compile_once(std::to_string(lanes), write, counts);
  TileKernels kernels{};
  unit.find("multiply", kernels.multiply);
  unit.find("softmax_step", kernels.softmax_step);
  unit.find("softmax_backward", kernels.softmax_backward);
  unit.find("chain", kernels.chain);
  unit.find("hide", kernels.hide);
  unit.find("drop", kernels.drop);
  unit.find("transpose", kernels.transpose);
  for (std::size_t type = 0; type < kernels.widen.size(); ++type) {
    unit.find(fmt::format("widen_{}", type), kernels.widen.at(type));
    unit.find(fmt::format("narrow_{}", type), kernels.narrow.at(type));
  }
  return kernels;
}

VariantKernels variant_kernels(const Analysis& analysis, int lanes, CompileCounts& counts) {
  Assembler assembler;
  write_variant(assembler, analysis, lanes);
  VariantKernels kernels;
  if (assembler.function_names().empty()) return kernels;
  const Unit& unit =
      compile_once(assembler.text(), [&]() -> const Assembler& { return assembler; }, counts);
  unit.find("mask", kernels.mask);
  unit.find("score", kernels.score);
  unit.find("derive", kernels.derive);
  return kernels;
}

}  // namespace flashjit::detail::cpu
