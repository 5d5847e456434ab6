#include "runtime/cuda/nvrtc.hpp"

#include <dlfcn.h>
#include <pthread.h>

#include <algorithm>
#include <cctype>
#include <cstdio>
#include <exception>
#include <functional>
#include <memory>
#include <mutex>

#include "runtime/cuda/driver.hpp"
#include "runtime/cuda/libraries.hpp"
#include "support/environment.hpp"
#include "support/fail.hpp"
#include "support/file.hpp"
#include "support/log.hpp"

namespace flashjit::detail::nvrtc {
namespace {

constexpr int kOldestMajor = 12;
constexpr int kNewestMajor = 13;

/// A driver loads the cubins of every compiler up to its own major version.
bool driver_can_load(int compiler_major) {
  const int driver_major = cuda::driver_version() / 1000;
  return driver_major < kOldestMajor || compiler_major <= driver_major;
}

Library open(const std::string& file) {
  void* const handle = dlopen(file.c_str(), RTLD_NOW | RTLD_LOCAL);
  if (handle == nullptr) throw PlatformError(dlerror());
  Library library;
  const auto resolve = [&]<class Function>(Function& function, const char* symbol) {
    function = reinterpret_cast<Function>(dlsym(handle, symbol));
    if (function == nullptr) fail<PlatformError>("{} lacks {}", file, symbol);
  };
#define FLASHJIT_RESOLVE(name, symbol, result, parameters) resolve(library.name, #symbol);
  FLASHJIT_NVRTC_FUNCTIONS(FLASHJIT_RESOLVE)
#undef FLASHJIT_RESOLVE
  library.path = file_holding(reinterpret_cast<const void*>(library.version));
  library.version(&library.major, &library.minor);
  if (library.major < kOldestMajor || !driver_can_load(library.major)) {
    fail<PlatformError>("{} is version {}.{}, which is {}", library.path, library.major,
                        library.minor,
                        library.major < kOldestMajor ? "too old" : "too new for the driver");
  }
  // NVRTC asks for this file by its bare name, which the loader may not find by itself.
  const std::string builtins = fmt::format("{}/libnvrtc-builtins.so.{}.{}", parent_of(library.path),
                                           library.major, library.minor);
  dlopen(builtins.c_str(), RTLD_NOW | RTLD_LOCAL);
  return library;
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
    for (const std::string& file :
         nvidia_library_candidates(fmt::format("libnvrtc.so.{}", major))) {
      try {
        return open(file);
      } catch (const PlatformError& error) {
        reasons += fmt::format("{}{}", reasons.empty() ? "" : "; ", error.what());
      }
    }
  }
  fail<PlatformError>(
      "NVRTC, which compiles the kernels, was not found ({}); install the CUDA toolkit, run `pip "
      "install {}` in the active environment, or set FLASHJIT_NVRTC to a libnvrtc.so",
      reasons, driver_can_load(kNewestMajor) ? "nvidia-cuda-nvrtc" : "nvidia-cuda-nvrtc-cu12");
}

/// The options that are part of the key.
std::vector<std::string> code_options(std::string_view arch) {
  // A `compute_` target would give no cubin, and would leave the inline assembly unchecked.
  const auto is_plain = [](unsigned char c) { return std::isalnum(c) != 0; };
  if (!arch.starts_with("sm_") || !std::ranges::all_of(arch.substr(3), is_plain)) {
    fail("unknown architecture '{}'; expected one such as sm_90a", arch);
  }
  return {fmt::format("-arch={}", arch), "-std=c++20", "-default-device", "--ptxas-options=-v"};
}

std::vector<std::string> all_options(const Library& nvrtc, std::string_view arch) {
  const auto since = [&](int major, int minor) {
    return std::pair(nvrtc.major, nvrtc.minor) >= std::pair(major, minor);
  };
  std::vector<std::string> options = code_options(arch);
  // Raising the limit would affect the whole process; the compile has a large stack of its own.
  options.emplace_back("--modify-stack-limit=false");
  // A hit in NVRTC's own cache comes without the assembler's report.
  if (since(12, 9)) options.emplace_back("--no-cache");
  return options;
}

void run_on_large_stack(const std::function<void()>& work) {
  constexpr std::size_t kStackBytes = std::size_t{128} << 20;
  struct Job {
    const std::function<void()>& work;
    std::exception_ptr error;
  } job{work, nullptr};
  const auto run = [](void* data) -> void* {
    auto& running = *static_cast<Job*>(data);
    try {
      running.work();
    } catch (...) {
      running.error = std::current_exception();
    }
    return nullptr;
  };
  pthread_attr_t attributes;
  pthread_attr_init(&attributes);
  pthread_attr_setstacksize(&attributes, kStackBytes);
  pthread_t thread{};
  const int error = pthread_create(&thread, &attributes, run, &job);
  pthread_attr_destroy(&attributes);
  if (error != 0) fail<PlatformError>("cannot start a thread for the compiler (error {})", error);
  pthread_join(thread, nullptr);
  if (job.error) std::rethrow_exception(job.error);
}

/// One translation unit inside NVRTC.
class Compilation {
 public:
  Compilation(const Library& nvrtc, const KernelSource& unit) : nvrtc_(nvrtc) {
    std::vector<const char*> names;
    std::vector<const char*> texts;
    for (const auto& [name, text] : unit.headers) {
      names.push_back(name.c_str());
      texts.push_back(text.c_str());
    }
    check(nvrtc.create(&program_, unit.source.c_str(), (unit.name + ".cu").c_str(),
                       static_cast<int>(names.size()), texts.data(), names.data()));
  }
  ~Compilation() { nvrtc_.destroy(&program_); }
  Compilation(const Compilation&) = delete;
  Compilation& operator=(const Compilation&) = delete;

  [[nodiscard]] Result run(const std::vector<std::string>& options) const {
    std::vector<const char*> words;
    words.reserve(options.size());
    for (const std::string& option : options) words.push_back(option.c_str());
    return nvrtc_.compile(program_, static_cast<int>(words.size()), words.data());
  }

  [[nodiscard]] std::string log() const {
    std::string text = fetch(nvrtc_.log_size, nvrtc_.log);
    text.erase(text.find_last_not_of('\0') + 1);
    return text;
  }

  [[nodiscard]] std::string cubin() const { return fetch(nvrtc_.cubin_size, nvrtc_.cubin); }

 private:
  void check(Result result) const {
    if (result != kSuccess) fail<PlatformError>("NVRTC failed: {}", nvrtc_.error_string(result));
  }

  std::string fetch(Result (*measure)(Program, std::size_t*),
                    Result (*copy)(Program, char*)) const {
    std::size_t bytes = 0;
    check(measure(program_, &bytes));
    std::string content(bytes, '\0');
    if (bytes > 0) check(copy(program_, content.data()));
    return content;
  }

  const Library& nvrtc_;
  Program program_ = nullptr;
};

CacheEntry compile_here(const Library& nvrtc, const KernelSource& unit, std::string_view arch) {
  const Compilation compilation(nvrtc, unit);
  const Result result = compilation.run(all_options(nvrtc, arch));
  CacheEntry entry{{}, fmt::format("NVRTC {}.{}", nvrtc.major, nvrtc.minor), compilation.log()};
  if (result == kErrorCompilation) {
    fail<InternalError>("{} could not compile the kernel '{}' for {}:\n{}", entry.compiler,
                        unit.name, arch, entry.log);
  }
  if (result == kErrorInvalidOption && entry.log.find("-arch") != std::string::npos) {
    fail("{} does not know the architecture '{}'; expected one such as sm_90a", entry.compiler,
         arch);
  }
  if (result != kSuccess) {
    fail<PlatformError>("{} ({}) failed on the kernel '{}' for {}: {}\n{}", entry.compiler,
                        nvrtc.path, unit.name, arch, nvrtc.error_string(result), entry.log);
  }
  entry.binary = compilation.cubin();
  if (entry.binary.empty()) fail<PlatformError>("{} gave no cubin for {}", entry.compiler, arch);
  return entry;
}

bool loadable(const CacheEntry& entry) {
  int major = 0;
  return std::sscanf(entry.compiler.c_str(), "NVRTC %d", &major) == 1 && driver_can_load(major);
}

}  // namespace

const Library& library() {
  // A failure is not remembered: importing torch, for one, can make the next search succeed.
  static std::mutex mutex;
  static const Library* found = nullptr;
  const std::lock_guard lock(mutex);
  if (found == nullptr) {
    found = new Library(search());
    log(LogLevel::debug, "loaded NVRTC {}.{} from {}", found->major, found->minor, found->path);
  }
  return *found;
}

CacheEntry compile(const KernelSource& unit, std::string_view arch) {
  const Library& nvrtc = library();
  CacheEntry entry;
  run_on_large_stack([&] { entry = compile_here(nvrtc, unit, arch); });
  return entry;
}

CacheKey key_of(const KernelSource& unit, std::string_view arch) {
  const std::vector<std::string> options = code_options(arch);
  std::vector<std::string_view> parts{"cubin"};
  parts.insert(parts.end(), options.begin(), options.end());
  parts.emplace_back(unit.source);
  for (const auto& [name, text] : unit.headers) {
    parts.emplace_back(name);
    parts.emplace_back(text);
  }
  return CacheKey::of(parts);
}

Cache::Found find_or_compile(Cache& cache, const KernelSource& unit, std::string_view arch) {
  return cache.get(key_of(unit, arch), unit.name, [&] { return compile(unit, arch); }, loadable);
}

}  // namespace flashjit::detail::nvrtc
