// The mock libnvrtc: compiles a kernel's text for the host, against the twin of ptx/.
#include "runtime/cuda/nvrtc.hpp"
#include "tests/support/own_file.hpp"

#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <numeric>
#include <span>
#include <sstream>

#include "mock/image.hpp"
#include "mock/process.hpp"

using namespace flashjit::detail::nvrtc;

#define FLASHJIT_DECLARE(name, symbol, result, parameters) \
  extern "C" __attribute__((visibility("default"))) result symbol parameters;
FLASHJIT_NVRTC_FUNCTIONS(FLASHJIT_DECLARE)

namespace fj::harness {
namespace {

namespace fs = std::filesystem;

// Any card that the mock driver may be told to be.
constexpr int kFirstCapability = 80;
constexpr int kNumCapabilities = 120;

struct Unit {
  std::string source;
  std::map<std::string, std::string> headers;
  std::string log;
  std::string image;
};

Unit& unit_of(Program program) { return *static_cast<Unit*>(program); }

// A line for each `FJ_KERNEL(threads) name(` or its like, which tells the driver of that kernel.
std::string entry_lines(const std::string& source) {
  const std::string marker = "_KERNEL(";
  std::string lines;
  for (std::size_t at = source.find(marker); at != std::string::npos;
       at = source.find(marker, at)) {
    const std::size_t open = at + marker.size() - 1;
    at = open + 1;
    for (int depth = 1; depth > 0; ++at) depth += (source.at(at) == '(') - (source.at(at) == ')');
    lines += "FJ_HARNESS_ENTRY(" + source.substr(at, source.find('(', at) - at) + ", " +
             source.substr(open + 1, at - open - 2) + ")\n";
  }
  return lines;
}

std::map<std::string, std::string> files_of(const Unit& unit) {
  std::map<std::string, std::string> files = twin_headers();
  for (const auto& [name, text] : unit.headers) {
    files.emplace(name,
                  name.starts_with("ptx/") ? "#error tests/harness/twin lacks this file" : text);
  }
  files["kernel.cu"] =
      unit.source + "\n#include \"harness/entry.cuh\"\n" + entry_lines(unit.source);
  return files;
}

std::vector<std::string> compile_command(const fs::path& folder, int capability) {
  std::vector<std::string> command;
  std::istringstream words(FLASHJIT_HARNESS_COMMAND);
  for (std::string word; std::getline(words, word, '|');) command.push_back(word);
  command.push_back("-fdebug-prefix-map=" + fs::canonical(folder).string() + "=.");
  command.push_back("-DFJ_HARNESS_CAPABILITY=" + std::to_string(capability));
  const fs::path driver = fs::path(flashjit::test::own_file()).replace_filename("libcuda.so.1");
  command.insert(command.end(), {"-I.", "-xc++", "kernel.cu", "-xnone", "-o", "kernel.so", driver,
                                 "-lm", "-lc", "-lgcc"});
  return command;
}

class TemporaryFolder {
 public:
  TemporaryFolder() : path_(fs::temp_directory_path() / "flashjit-harness-XXXXXX") {
    if (mkdtemp(path_.data()) == nullptr) throw std::runtime_error("cannot create " + path_);
  }
  ~TemporaryFolder() {
    std::error_code ignored;
    fs::remove_all(path_, ignored);
  }
  TemporaryFolder(const TemporaryFolder&) = delete;
  TemporaryFolder& operator=(const TemporaryFolder&) = delete;

  [[nodiscard]] fs::path path() const { return path_; }

 private:
  std::string path_;
};

int capability_in(std::span<const char* const> options) {
  constexpr std::string_view kPrefix = "-arch=sm_";
  for (const std::string_view option : options) {
    if (option.starts_with(kPrefix)) return std::stoi(std::string(option.substr(kPrefix.size())));
  }
  throw std::runtime_error("the options name no architecture");
}

std::string compile_image(const Unit& unit, int capability) {
  if (std::getenv("FLASHJIT_CACHE_DIR") == nullptr) {
    throw std::runtime_error(
        "the test harness would put its kernels among the real ones; set FLASHJIT_CACHE_DIR");
  }
  const TemporaryFolder folder;
  for (const auto& [name, text] : files_of(unit)) {
    fs::create_directories((folder.path() / name).parent_path());
    std::ofstream(folder.path() / name) << text;
  }
  const Outcome outcome = run_process(compile_command(folder.path(), capability), folder.path());
  if (!outcome.succeeded) throw std::runtime_error(outcome.output);
  std::ostringstream object;
  object << std::ifstream(folder.path() / "kernel.so", std::ios::binary).rdbuf();
  const ImageHeader header{.object_bytes = object.view().size()};
  return std::string(reinterpret_cast<const char*>(&header), sizeof(header)) + object.str();
}

}  // namespace
}  // namespace fj::harness

using fj::harness::unit_of;

Result nvrtcVersion(int* major, int* minor) {
  *major = 13;
  *minor = 0;
  return kSuccess;
}

Result nvrtcGetNumSupportedArchs(int* count) {
  *count = fj::harness::kNumCapabilities;
  return kSuccess;
}

Result nvrtcGetSupportedArchs(int* capabilities) {
  std::iota(capabilities, capabilities + fj::harness::kNumCapabilities,
            fj::harness::kFirstCapability);
  return kSuccess;
}

const char* nvrtcGetErrorString(Result error) {
  return error == kSuccess ? "NVRTC_SUCCESS" : "NVRTC_ERROR_COMPILATION";
}

Result nvrtcCreateProgram(Program* program, const char* source, const char*, int num_headers,
                          const char* const* headers, const char* const* header_names) {
  *program = new fj::harness::Unit{source, {}, {}, {}};
  for (int i = 0; i < num_headers; ++i) unit_of(*program).headers[header_names[i]] = headers[i];
  return kSuccess;
}

Result nvrtcDestroyProgram(Program* program) {
  delete &unit_of(*program);
  *program = nullptr;
  return kSuccess;
}

Result nvrtcCompileProgram(Program program, int count, const char* const* options) try {
  unit_of(program).image =
      compile_image(unit_of(program), fj::harness::capability_in({options, options + count}));
  return kSuccess;
} catch (const std::exception& error) {
  unit_of(program).log = error.what();
  return kErrorCompilation;
}

Result nvrtcGetProgramLogSize(Program program, std::size_t* bytes) {
  *bytes = unit_of(program).log.size() + 1;
  return kSuccess;
}

Result nvrtcGetProgramLog(Program program, char* text) {
  text[unit_of(program).log.copy(text, std::string::npos)] = '\0';
  return kSuccess;
}

Result nvrtcGetCUBINSize(Program program, std::size_t* bytes) {
  *bytes = unit_of(program).image.size();
  return kSuccess;
}

Result nvrtcGetCUBIN(Program program, char* image) {
  unit_of(program).image.copy(image, std::string::npos);
  return kSuccess;
}
