#pragma once

#include <dlfcn.h>

#include <filesystem>
#include <string>

namespace flashjit::test {

/// For a mock of NVRTC: where it lies. The library's private copy has that path as its name.
[[gnu::visibility("hidden")]] inline std::string own_file() {
  Dl_info self{};
  dladdr(reinterpret_cast<void*>(&own_file), &self);
  const std::string name = self.dli_fname;
  if (!name.starts_with("/proc/self/fd/")) return std::filesystem::absolute(name);
  return std::filesystem::read_symlink(name).string().substr(sizeof("/memfd:") - 1);
}

}  // namespace flashjit::test
