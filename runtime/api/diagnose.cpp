#include <unistd.h>

#include <functional>
#include <set>

#include "cache/store.hpp"
#include "flashjit/platform.hpp"
#include "generator/architecture.hpp"
#include "runtime/cpu/module.hpp"
#include "runtime/cuda/context.hpp"
#include "runtime/cuda/libraries.hpp"
#include "runtime/cuda/nvrtc.hpp"
#include "runtime/distributed/transport/nccl_api.hpp"
#include "support/fail.hpp"
#include "support/stopwatch.hpp"

namespace flashjit {
namespace detail {
namespace {

/// `probe` says what it found, or throws what is wrong.
Finding examine(const char* component, const std::function<std::string()>& probe) {
  try {
    return {component, true, probe()};
  } catch (const Error& error) {
    return {component, false, error.what()};
  }
}

std::string probe_driver() {
  // A driver that sees no GPU is still a driver.
  if (cuda::driver_version() == 0 || cuda::has_gpu()) cuda::driver();
  const int version = cuda::driver_version();
  return fmt::format("supports CUDA {}.{}", version / 1000, version % 1000 / 10);
}

std::string probe_gpu(int index, std::set<int>& capabilities) {
  const cuda::Card card = cuda::find_card(index);
  if (const std::string obstacle = card.obstacle(); !obstacle.empty())
    throw PlatformError(obstacle);
  capabilities.insert(card.major * 10 + card.minor);
  return fmt::format("{} (index {}, compute capability {}.{}, {} multiprocessors)", card.name,
                     index, card.major, card.minor, card.num_multiprocessors);
}

std::string probe_nvrtc(const std::set<int>& capabilities) {
  const nvrtc::Library& library = nvrtc::library();
  const nvrtc::Release release = library.release;
  const std::string found =
      fmt::format("version {}.{} at {}", release.major, release.minor, library.path);
  KernelSource trial;
  trial.name = "trial";
  trial.source = R"(extern "C" __global__ void trial(float* x) { *x += 1; })";
  const Stopwatch watch;
  for (const int capability : capabilities) nvrtc::compile(trial, architecture_name(capability));
  std::string detail =
      fmt::format("{}; a trial kernel compiled in {:.2f} s", found, watch.seconds());
  // 12.0 lacks Hopper's additions of vectors to memory, and Ada's conversions of fp8.
  const bool is_first = release < nvrtc::Release{12, 1};
  if (capabilities.contains(90) && is_first) {
    fail<PlatformError>("{} cannot compile the backward pass for Hopper; {}", found,
                        nvrtc::how_to_upgrade());
  }
  if (capabilities.contains(90) && release < nvrtc::kRecommended) {
    detail += fmt::format(". Some of Hopper's kernels are slower before {}; {}",
                          nvrtc::kRecommended.name(), nvrtc::how_to_upgrade());
  } else if (capabilities.contains(89) && is_first) {
    detail += ". It cannot compile fp8 for sm_89; " + nvrtc::how_to_upgrade();
  }
  return detail;
}

std::string probe_nccl() try {
  const auto get_version = nccl::api().get_version;
  int version = 0;
  nccl::check(get_version(&version), "giving its version");
  return fmt::format("version {}.{}.{} at {}", version / 10000, version / 100 % 100, version % 100,
                     file_holding(reinterpret_cast<const void*>(get_version)));
} catch (const PlatformError& error) {
  fail<PlatformError>("{}; only runs across GPUs need it", error.what());
}

std::string probe_llvm() {
  const auto& [jit, path, problem] = cpu_module();
  if (jit == nullptr) throw PlatformError(problem);
  return fmt::format("version {} in {}, compiling for {}", jit->llvm_version, path, jit->processor);
}

std::string probe_cache(const std::string& cache_dir) {
  const Store store(cache_dir);
  try {
    store.check_writable();
  } catch (const PlatformError& error) {
    if (store.directory().empty() || access((store.entries_folder() + "/.").c_str(), X_OK) != 0) {
      fail<PlatformError>("{}; set FLASHJIT_CACHE_DIR to a writable folder", error.what());
    }
    return fmt::format(
        "{} is read-only: its {} kernels serve, and new ones are kept in memory only ({})",
        store.directory(), store.entries().size(), error.what());
  }
  return fmt::format("{} is writable", store.directory());
}

}  // namespace
}  // namespace detail

std::vector<Finding> diagnose(const std::string& cache_dir) {
  using namespace detail;
  std::vector<Finding> findings{examine("driver", probe_driver)};
  int count = 0;
  try {
    count = cuda::num_cards();
  } catch (const PlatformError& error) {
    findings.push_back(
        {"gpu", false, findings[0].usable ? error.what() : "none can be seen without a driver"});
  }
  std::set<int> capabilities;
  for (int index = 0; index < count; ++index) {
    findings.push_back(examine("gpu", [&] { return probe_gpu(index, capabilities); }));
  }
  // A machine without a GPU compiles for Hopper unless it is told otherwise.
  if (capabilities.empty()) capabilities.insert(90);
  findings.push_back(examine("nvrtc", [&] { return probe_nvrtc(capabilities); }));
  findings.push_back(examine("nccl", probe_nccl));
  findings.push_back(examine("llvm", probe_llvm));
  findings.push_back(examine("cache", [&] { return probe_cache(cache_dir); }));
  return findings;
}

}  // namespace flashjit
