#include "runtime/cuda/driver.hpp"

#include <dlfcn.h>

#include "support/fail.hpp"
#include "support/fork.hpp"

namespace flashjit::detail::cuda {
namespace {

constexpr int kOldestVersion = 12000;

/// The library, not yet initialised.
struct Loaded {
  Driver functions;
  int version = 0;
  bool absent = false;
  std::string problem;
};

Loaded load() {
  Loaded loaded;
  // The name without a version may be the toolkit's stub.
  void* const library = dlopen("libcuda.so.1", RTLD_NOW | RTLD_LOCAL);
  if (library == nullptr) {
    loaded.absent = true;
    loaded.problem = fmt::format(
        "no NVIDIA driver was found ({}); install version 525 or later, give a container the GPU "
        "with --gpus, or run on the CPU",
        dlerror());
    return loaded;
  }
  const char* missing = nullptr;
  const auto resolve = [&]<class Function>(Function& function, const char* symbol, bool needed) {
    function = reinterpret_cast<Function>(dlsym(library, symbol));
    if (function == nullptr && needed) missing = symbol;
  };
#define FLASHJIT_NEEDED(name, symbol, parameters) resolve(loaded.functions.name, #symbol, true);
#define FLASHJIT_OPTIONAL(name, symbol, parameters) resolve(loaded.functions.name, #symbol, false);
  FLASHJIT_DRIVER_FUNCTIONS(FLASHJIT_NEEDED)
  FLASHJIT_OPTIONAL_DRIVER_FUNCTIONS(FLASHJIT_OPTIONAL)
#undef FLASHJIT_NEEDED
#undef FLASHJIT_OPTIONAL

  const Driver& api = loaded.functions;
  if (api.get_version == nullptr || api.get_version(&loaded.version) != kSuccess)
    loaded.version = 0;
  if (loaded.version != 0 && loaded.version < kOldestVersion) {
    loaded.problem = fmt::format(
        "the NVIDIA driver supports only CUDA {}.{}; install version 525 or later, for CUDA 12",
        loaded.version / 1000, loaded.version % 1000 / 10);
  } else if (missing != nullptr) {
    loaded.problem = fmt::format(
        "libcuda.so.1 lacks {}; install NVIDIA's driver, version 525 or later", missing);
  }
  return loaded;
}

// Neither this nor `started` is destroyed, since engines may be released as the program exits.
const Loaded& library() {
  return once([] { return load(); });
}

std::string describe(Result result) {
  const Driver& api = library().functions;
  const char* name = nullptr;
  const char* words = nullptr;
  if (api.get_error_name(result, &name) != kSuccess || name == nullptr ||
      api.get_error_string(result, &words) != kSuccess || words == nullptr) {
    return fmt::format("CUDA error {}", result);
  }
  return fmt::format("{} ({})", words, name);
}

Loaded start() {
  Loaded state = library();
  if (!state.problem.empty()) return state;
  Result result = state.functions.init(0);
  int count = 0;
  if (result == kSuccess) result = state.functions.device_count(&count);
  if (result == kErrorStubLibrary) {
    state.absent = true;
    state.problem =
        "libcuda.so.1 is the toolkit's stub, not a driver; take its folder out of LD_LIBRARY_PATH "
        "and install NVIDIA's driver, or run on the CPU";
  } else if (result == kErrorNoDevice || (result == kSuccess && count == 0)) {
    state.absent = true;
    state.problem =
        "the NVIDIA driver sees no GPU; check nvidia-smi and CUDA_VISIBLE_DEVICES, or run on the "
        "CPU";
  } else if (result != kSuccess) {
    state.problem = fmt::format(
        "the NVIDIA driver failed to start: {}; check nvidia-smi, or ask for the CPU by name",
        describe(result));
  }
  return state;
}

const Loaded& started() {
  return once([] { return start(); });
}

}  // namespace

const Driver& driver() {
  const Loaded& state = started();
  if (!state.problem.empty()) throw PlatformError(state.problem);
  return state.functions;
}

bool has_gpu() {
  if (started().absent) return false;
  driver();
  return true;
}

int driver_version() { return library().version; }

void fail_with(Result result, const std::string& action) {
  fail<PlatformError>("{} failed: {}", action, describe(result));
}

}  // namespace flashjit::detail::cuda
