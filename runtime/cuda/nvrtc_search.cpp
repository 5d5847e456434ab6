// Which NVRTC to use, and what to tell a user who needs another.
#include <dlfcn.h>
#include <fcntl.h>
#include <sys/mman.h>
#include <sys/sendfile.h>
#include <unistd.h>

#include <algorithm>
#include <climits>
#include <cstdio>
#include <cstdlib>
#include <functional>
#include <map>
#include <system_error>

#include "runtime/cuda/driver.hpp"
#include "runtime/cuda/libraries.hpp"
#include "runtime/cuda/nvrtc.hpp"
#include "support/environment.hpp"
#include "support/fail.hpp"
#include "support/file.hpp"
#include "support/fork.hpp"
#include "support/log.hpp"

namespace flashjit::detail::nvrtc {
namespace {

constexpr int kOldestMajor = 12;
constexpr int kNewestMajor = 13;

void resolve_functions(Library& library, const std::string& file) {
  void* const handle = dlopen(file.c_str(), RTLD_NOW | RTLD_LOCAL);
  if (handle == nullptr) throw PlatformError(dlerror());
  const auto resolve = [&]<class Function>(Function& function, const char* symbol) {
    function = reinterpret_cast<Function>(dlsym(handle, symbol));
    if (function == nullptr) fail<PlatformError>("{} lacks {}", file, symbol);
  };
#define FLASHJIT_RESOLVE(name, symbol, result, parameters) resolve(library.name, #symbol);
  FLASHJIT_NVRTC_FUNCTIONS(FLASHJIT_RESOLVE)
#undef FLASHJIT_RESOLVE
}

/// NVRTC keeps some of a compile's options for the rest of the process, and cuDNN's make our
/// kernels slower. A copy of the file has state of its own. Others who ask for the library by name
/// get the original, which was loaded first.
Library private_copy_of(const Library& shared) {
  constexpr std::size_t kLongestName = 249;
  const int original = ::open(shared.path.c_str(), O_RDONLY | O_CLOEXEC);
  // It stays open, as the loader knows the copy by this number.
  const int copy = memfd_create(shared.path.substr(0, kLongestName).c_str(), MFD_CLOEXEC);
  ssize_t sent = 0;
  while ((sent = sendfile(copy, original, nullptr, INT_MAX)) > 0) {
  }
  close(original);
  try {
    if (sent < 0) throw PlatformError(std::system_category().message(errno));
    Library own = shared;
    resolve_functions(own, fmt::format("/proc/self/fd/{}", copy));
    return own;
  } catch (const PlatformError& error) {
    // Some systems let no code run from memory files.
    close(copy);
    log(LogLevel::info, "sharing {} with the rest of the process: {}", shared.path, error.what());
    return shared;
  }
}

Library open(const std::string& file) {
  Library library;
  resolve_functions(library, file);
  library.path = file_holding(reinterpret_cast<const void*>(library.version));
  auto& [major, minor] = library.release;
  library.version(&major, &minor);
  if (major < kOldestMajor || !driver_can_load(major)) {
    fail<PlatformError>("{} is version {}.{}, which is {}", library.path, major, minor,
                        major < kOldestMajor ? "too old" : "too new for the driver");
  }
  int count = 0;
  library.num_architectures(&count);
  library.capabilities.resize(count);
  library.architectures(library.capabilities.data());
  // NVRTC asks for this file by its bare name, which the loader may not find by itself.
  const std::string builtins =
      fmt::format("{}/libnvrtc-builtins.so.{}.{}", parent_of(library.path), major, minor);
  dlopen(builtins.c_str(), RTLD_NOW | RTLD_LOCAL);
  return library;
}

/// Read from the name of the built-ins beside `file`, since a library once opened stays in the
/// process. -1 if they are not there.
int likely_minor(const std::string& file, int major) {
  int minor = -1;
  for (const std::string& path :
       matching_paths(parent_of(file), fmt::format("/libnvrtc-builtins.so.{}.*", major))) {
    const std::size_t start = path.rfind(".so.") + fmt::formatted_size(".so.{}.", major);
    minor = std::max(minor, std::atoi(&path[start]));
  }
  return minor;
}

/// Adds to `reasons` why each that it tried could not be used.
std::optional<Library> newest_of(int major, std::string& reasons) {
  std::multimap<int, std::string, std::greater<>> files;
  for (const std::string& file : nvidia_library_candidates(fmt::format("libnvrtc.so.{}", major))) {
    // The first is the bare name, whose version shows only once it is open.
    files.emplace(files.empty() ? INT_MAX : likely_minor(file, major), file);
  }
  std::optional<Library> newest;
  for (const auto& [minor, file] : files) {
    if (newest && minor <= newest->release.minor) break;
    try {
      Library found = open(file);
      if (!newest || found.release > newest->release) newest = std::move(found);
    } catch (const PlatformError& error) {
      reasons += fmt::format("{}{}", reasons.empty() ? "" : "; ", error.what());
    }
  }
  return newest;
}

Library search() {
  if (const std::string named = environment("FLASHJIT_NVRTC"); !named.empty()) {
    try {
      return open(named);
    } catch (const PlatformError& error) {
      fail<PlatformError>(
          "FLASHJIT_NVRTC names no usable NVRTC: {}; name a libnvrtc.so, or unset it",
          error.what());
    }
  }
  std::string reasons;
  for (int major = kNewestMajor; major >= kOldestMajor; --major) {
    if (!driver_can_load(major)) continue;
    if (std::optional<Library> found = newest_of(major, reasons)) return *std::move(found);
  }
  fail<PlatformError>(
      "NVRTC, which compiles the kernels, was not found ({}); install the CUDA toolkit, run `pip "
      "install {}` in the active environment, or set FLASHJIT_NVRTC to a libnvrtc.so",
      reasons, driver_can_load(kNewestMajor) ? "nvidia-cuda-nvrtc" : "nvidia-cuda-nvrtc-cu12");
}

}  // namespace

std::string Release::name() const { return fmt::format("NVRTC {}.{}", major, minor); }

std::optional<Release> Release::of(const CacheEntry& entry) {
  Release release;
  if (std::sscanf(entry.compiler.c_str(), "NVRTC %d.%d", &release.major, &release.minor) != 2) {
    return std::nullopt;
  }
  return release;
}

bool driver_can_load(int compiler_major) {
  const int driver_major = cuda::driver_version() / 1000;
  return driver_major < kOldestMajor || compiler_major <= driver_major;
}

const Library& library() {
  // A failure is not remembered: importing torch, for one, can make the next search succeed.
  static Mutex mutex;
  static const Library* found = nullptr;
  // First, since the driver may register its own handlers for forks as it loads.
  (void)cuda::driver_version();
  std::unique_lock lock(mutex);
  if (found != nullptr) return *found;
  found = new Library(private_copy_of(search()));
  lock.unlock();
  log(LogLevel::debug, "loaded {} from {}", found->release.name(), found->path);
  return *found;
}

std::string how_to_upgrade() {
  const bool allows_newest = driver_can_load(kNewestMajor);
  std::string advice = fmt::format("upgrade NVRTC with `pip install --upgrade nvidia-cuda-nvrtc{}`",
                                   allows_newest ? "" : "-cu12");
  if (cuda::driver_version() == 0) advice += " (nvidia-cuda-nvrtc-cu12 for a driver before 580)";
  advice += " or a newer CUDA toolkit";
  if (!allows_newest) advice += fmt::format("; NVRTC {} also needs driver 580", kNewestMajor);
  if (!environment("FLASHJIT_NVRTC").empty()) advice += "; then change or unset FLASHJIT_NVRTC";
  return advice;
}

}  // namespace flashjit::detail::nvrtc
