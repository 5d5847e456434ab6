#include "runtime/cuda/nvrtc.hpp"

#include <pthread.h>

#include <algorithm>
#include <cctype>
#include <cstdlib>
#include <exception>
#include <functional>

#include "generator/architecture.hpp"
#include "support/fail.hpp"
#include "support/fork.hpp"

namespace flashjit::detail::nvrtc {
namespace {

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
  std::vector<std::string> options = code_options(arch);
  // Raising the limit would affect the whole process; the compile has a large stack of its own.
  options.emplace_back("--modify-stack-limit=false");
  // A hit in NVRTC's own cache comes without the assembler's report.
  if (nvrtc.release >= Release{12, 9}) options.emplace_back("--no-cache");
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

/// The first line of a compiler's log that reports an error.
std::string_view first_error(std::string_view log) {
  const std::size_t start = std::min(log.find("error"), log.size());
  return log.substr(start, log.find('\n', start) - start);
}

CacheEntry compile_here(const Library& nvrtc, const KernelSource& unit, std::string_view arch) {
  const ForkGuard guard;  // NVRTC has locks of its own
  const Compilation compilation(nvrtc, unit);
  const Result result = compilation.run(all_options(nvrtc, arch));
  CacheEntry entry{{}, nvrtc.release.name(), compilation.log()};
  if (result == kErrorCompilation && nvrtc.release < kRecommended) {
    fail<PlatformError>("{} ({}) cannot compile the kernel '{}' for {} ({}); {}", entry.compiler,
                        nvrtc.path, unit.name, arch, first_error(entry.log), how_to_upgrade());
  }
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

}  // namespace

void check_architecture(std::string_view arch) {
  const Library& nvrtc = library();
  const int wanted = arch.starts_with("sm_") ? std::atoi(std::string(arch.substr(3)).c_str()) : 0;
  if (std::ranges::count(nvrtc.capabilities, wanted) > 0) return;
  const std::string unknown = fmt::format("{} ({}) does not know the architecture '{}'",
                                          nvrtc.release.name(), nvrtc.path, arch);
  if (wanted == 101 && nvrtc.release.major >= 13) {
    fail("{}; expected sm_110, as CUDA 13 calls it, or NVRTC 12 in FLASHJIT_NVRTC", unknown);
  }
  // sm_88 came with CUDA 13, long after the rest of its generation.
  if (wanted >= kFirstOpenCapability || wanted == 88) {
    fail<PlatformError>("{}; if that is your GPU's, {}", unknown, how_to_upgrade());
  }
  fail("{}; expected one such as sm_90a", unknown);
}

CacheEntry compile(const KernelSource& unit, std::string_view arch) {
  check_architecture(arch);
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

}  // namespace flashjit::detail::nvrtc
