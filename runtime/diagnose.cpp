#include <functional>

#include "flashjit/platform.hpp"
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

std::string probe_gpu(int index) {
  const cuda::Card card = cuda::find_card(index);
  if (const std::string obstacle = card.obstacle(); !obstacle.empty())
    throw PlatformError(obstacle);
  return fmt::format("{} (index {}, compute capability {}.{}, {} multiprocessors)", card.name,
                     index, card.major, card.minor, card.num_multiprocessors);
}

std::string probe_nvrtc() {
  const nvrtc::Library& library = nvrtc::library();
  KernelSource trial;
  trial.name = "trial";
  trial.source = R"(extern "C" __global__ void trial(float* x) { *x += 1; })";
  const Stopwatch watch;
  nvrtc::compile(trial, "sm_90a");
  return fmt::format("version {}.{} at {}; a trial kernel compiled in {:.2f} s", library.major,
                     library.minor, library.path, watch.seconds());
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
  const CpuModuleStatus status = cpu_module_status();
  if (!status.available) throw PlatformError(status.problem);
  return fmt::format("version {} in {}, compiling for {}", status.llvm_version, status.path,
                     status.target);
}

std::string probe_cache(const std::string& cache_dir) {
  const Cache cache(cache_dir);
  try {
    cache.check_writable();
  } catch (const PlatformError& error) {
    fail<PlatformError>("{}; set FLASHJIT_CACHE_DIR to a writable folder", error.what());
  }
  return fmt::format("{} is writable", cache.directory());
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
  for (int index = 0; index < count; ++index) {
    findings.push_back(examine("gpu", [index] { return probe_gpu(index); }));
  }
  findings.push_back(examine("nvrtc", probe_nvrtc));
  findings.push_back(examine("nccl", probe_nccl));
  findings.push_back(examine("llvm", probe_llvm));
  findings.push_back(examine("cache", [&] { return probe_cache(cache_dir); }));
  return findings;
}

}  // namespace flashjit
