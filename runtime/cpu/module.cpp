#include "runtime/cpu/module.hpp"

#include <dlfcn.h>
#include <link.h>
#include <unistd.h>

#include <array>
#include <climits>
#include <cstdlib>
#include <vector>

#include "support/fail.hpp"
#include "support/fork.hpp"

namespace flashjit::detail {
namespace {

constexpr const char* kModuleName = "libflashjit_llvm.so";
constexpr const char* kRemedy = "Install LLVM (llvm-19-dev) and build flashjit again";

/// The folder of the library or program that holds this code; empty if it cannot be told.
std::string find_own_folder() {
  Dl_info info{};
  void* found = nullptr;
  if (dladdr1(&kModuleName, &info, &found, RTLD_DL_LINKMAP) == 0) return {};
  const char* name = static_cast<const link_map*>(found)->l_name;
  std::array<char, PATH_MAX> path{};
  if (realpath(*name != '\0' ? name : "/proc/self/exe", path.data()) == nullptr) return {};
  const std::string file = path.data();
  return file.substr(0, file.rfind('/'));
}

// Found at load time: the library may have been opened by a path that a later chdir spoils.
const std::string& own_folder() {
  static const std::string folder = find_own_folder();
  return folder;
}
[[gnu::constructor]] void remember_own_folder() { own_folder(); }

CpuModule unavailable(const std::string& reason) {
  return {.problem = fmt::format("{}. {}", reason, kRemedy)};
}

CpuModule open_module(const std::string& path) {
  const ForkGuard guard;
  // Never closed, since compiled code lives as long as the process.
  void* library = dlopen(path.c_str(), RTLD_NOW | RTLD_LOCAL);
  void* entry = library != nullptr ? dlsym(library, kOpenJitSymbol) : nullptr;
  // NOLINTNEXTLINE(concurrency-mt-unsafe): glibc keeps the message per thread.
  if (entry == nullptr) return unavailable(fmt::format("cannot load {}: {}", path, dlerror()));

  const char* problem = "";
  const JitInterface* jit = reinterpret_cast<OpenJit*>(entry)(&problem);
  if (jit == nullptr) return unavailable(fmt::format("LLVM cannot start in {}: {}", path, problem));
  if (jit->version != JitInterface::kVersion) {
    return unavailable(fmt::format("{} belongs to another release of flashjit", path));
  }
  return {jit, path};
}

}  // namespace

CpuModule load_cpu_module(std::span<const std::string> folders) {
  std::string searched;
  for (const std::string& folder : folders) {
    const std::string path = folder + "/" + kModuleName;
    if (access(path.c_str(), F_OK) == 0) return open_module(path);
    searched += (searched.empty() ? "" : " or ") + folder;
  }
  return unavailable(fmt::format("there is no {} in {}", kModuleName, searched));
}

const CpuModule& cpu_module() {
  return once([] {
    const std::string& folder = own_folder();
    if (folder.empty()) return unavailable("cannot tell which folder flashjit was loaded from");
    const std::string parent = folder.substr(0, folder.rfind('/'));
    std::vector<std::string> folders{folder};
    if (folder != parent + "/lib") folders.push_back(parent + "/lib");
    return load_cpu_module(folders);
  });
}

const JitInterface& host_jit() {
  const CpuModule& module = cpu_module();
  if (module.jit == nullptr) {
    fail<PlatformError>("the CPU back end is not available: {}", module.problem);
  }
  return *module.jit;
}

}  // namespace flashjit::detail
