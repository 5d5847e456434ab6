#include "runtime/cuda/libraries.hpp"

#include <dlfcn.h>
#include <link.h>

#include <algorithm>
#include <climits>
#include <cstdlib>
#include <memory>
#include <string_view>

#include "support/environment.hpp"
#include "support/file.hpp"

namespace flashjit::detail {
namespace {

/// The folders of Python packages that the process has loaded a library from, such as torch's.
std::vector<std::string> loaded_package_folders() {
  std::vector<std::string> folders;
  dl_iterate_phdr(
      [](dl_phdr_info* info, std::size_t, void* data) {
        constexpr std::string_view kMarker = "-packages/";
        auto& found = *static_cast<std::vector<std::string>*>(data);
        const std::string_view path = info->dlpi_name != nullptr ? info->dlpi_name : "";
        const std::size_t place = path.rfind(kMarker);
        if (place == std::string_view::npos) return 0;
        const std::string folder(path.substr(0, place + kMarker.size() - 1));
        if (std::ranges::count(found, folder) == 0) found.push_back(folder);
        return 0;
      },
      &folders);
  return folders;
}

}  // namespace

std::string file_holding(const void* address) {
  Dl_info info{};
  link_map* map = nullptr;
  if (dladdr1(address, &info, reinterpret_cast<void**>(&map), RTLD_DL_LINKMAP) == 0) return {};
  // The program itself has no name in the loader's list.
  const char* name = map->l_name[0] != '\0' ? map->l_name : "/proc/self/exe";
  const std::unique_ptr<char, decltype(&std::free)> real(realpath(name, nullptr), &std::free);
  return real ? real.get() : name;
}

std::vector<std::string> nvidia_library_candidates(const std::string& soname) {
  std::vector<std::string> candidates{soname};
  const auto search = [&](const std::string& folder, const std::string& pattern) {
    if (folder.empty()) return;
    for (const std::string& path : matching_paths(folder, pattern + soname)) {
      if (std::ranges::count(candidates, path) == 0) candidates.push_back(path);
    }
  };
  for (const char* variable : {"CUDA_HOME", "CUDA_PATH"}) search(environment(variable), "/lib*/");
  search("/usr/local", "/cuda*/lib*/");
  search("/opt", "/cuda*/lib*/");
  for (const std::string& folder : loaded_package_folders()) search(folder, "/nvidia/*/lib/");
  for (const char* variable : {"VIRTUAL_ENV", "CONDA_PREFIX"}) {
    search(environment(variable), "/lib/");
    search(environment(variable), "/lib/python3*/site-packages/nvidia/*/lib/");
  }
  // scripts/setup.sh puts it beside bin/ and lib/.
  const std::string own = file_holding(reinterpret_cast<const void*>(&loaded_package_folders));
  search(parent_of(parent_of(own)), "/nvrtc/nvidia/*/lib/");
  return candidates;
}

}  // namespace flashjit::detail
