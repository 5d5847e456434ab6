// Stands in for one release of NVRTC, with the faults of the real one, or for a driver's version.
// A copy in the folder `12.6/lib` is release 12.6. Its cubins cannot run.
#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <string>
#include <vector>

#include "runtime/cuda/nvrtc.hpp"
#include "tests/support/own_file.hpp"

using namespace flashjit::detail::nvrtc;

#define FLASHJIT_DECLARE(name, symbol, result, parameters) \
  extern "C" __attribute__((visibility("default"))) result symbol parameters;
FLASHJIT_NVRTC_FUNCTIONS(FLASHJIT_DECLARE)
FLASHJIT_DECLARE(, cuDriverGetVersion, int, (int* version))

namespace {

struct Unit {
  std::string name;
  std::string log;
};

Unit& unit_of(Program program) { return *static_cast<Unit*>(program); }

Release release() {
  std::string folder = flashjit::test::own_file();
  folder.erase(folder.rfind("/lib/"));
  Release found;
  std::sscanf(&folder[folder.rfind('/') + 1], "%d.%d", &found.major, &found.minor);
  return found;
}

std::vector<int> capabilities() {
  std::vector<int> known{80, 86, 89, 90};
  if (release() >= Release{12, 8}) known.insert(known.end(), {100, 120});
  if (release() >= Release{12, 9}) known.push_back(103);
  if (release() >= Release{13, 5}) known.push_back(107);
  return known;
}

template <class T>
Result give(T* place, T value) {
  *place = value;
  return kSuccess;
}

}  // namespace

int cuDriverGetVersion(int* version) { return give(version, release().major * 1000); }

Result nvrtcVersion(int* major, int* minor) {
  *major = release().major;
  return give(minor, release().minor);
}

Result nvrtcGetNumSupportedArchs(int* count) {
  return give(count, static_cast<int>(capabilities().size()));
}

Result nvrtcGetSupportedArchs(int* list) {
  std::ranges::copy(capabilities(), list);
  return kSuccess;
}

const char* nvrtcGetErrorString(Result) { return "NVRTC_ERROR"; }

Result nvrtcCreateProgram(Program* program, const char*, const char* name, int, const char* const*,
                          const char* const*) {
  return give<Program>(program, new Unit{name, {}});
}

Result nvrtcDestroyProgram(Program* program) {
  delete &unit_of(*program);
  return kSuccess;
}

Result nvrtcCompileProgram(Program program, int, const char* const* options) {
  Unit& unit = unit_of(program);
  const std::string arch = options[0];
  if (std::ranges::count(capabilities(), std::stoi(arch.substr(arch.find('_') + 1))) == 0) {
    unit.log = "nvrtc: error: invalid value for --gpu-architecture (-arch)\n";
    return kErrorInvalidOption;
  }
  if (std::getenv("FLASHJIT_MOCK_BROKEN") != nullptr) return kErrorCompilation;
  if (!arch.ends_with("sm_90a")) return kSuccess;
  if (unit.name == "backward.cu" && release() < Release{12, 1}) {
    for (int line = 0; line < 50; ++line) {
      unit.log += "ptxas application ptx input, line 1; error   : Vector operand is not allowed\n";
    }
    return kErrorCompilation;
  }
  if (unit.name == "forward.cu" && release() < Release{12, 8}) {
    unit.log =
        "ptxas info    : (C7514) Potential Performance Loss: wgmma.mma_async instructions are "
        "serialized due to non wgmma instructions reading accumulator registers\n";
  }
  return kSuccess;
}

Result nvrtcGetProgramLogSize(Program program, std::size_t* bytes) {
  return give(bytes, unit_of(program).log.size());
}

Result nvrtcGetProgramLog(Program program, char* text) {
  std::ranges::copy(unit_of(program).log, text);
  return kSuccess;
}

Result nvrtcGetCUBINSize(Program, std::size_t* bytes) { return give<std::size_t>(bytes, 1); }

Result nvrtcGetCUBIN(Program, char* image) { return give(image, 'x'); }
