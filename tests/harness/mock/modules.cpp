// The mock libcuda's modules and launches.
#include <dlfcn.h>
#include <fmt/core.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cstring>
#include <map>
#include <utility>

#include "device/memory.hpp"
#include "device/scheduler.hpp"
#include "mock/driver.hpp"
#include "mock/image.hpp"

namespace fj::harness {
namespace {

struct Module;

struct Function {
  const Module* module;
  std::string name;
  const Entry* entry;
  unsigned max_shared_bytes = 48 * 1024;
};

struct Module {
  int descriptor = memfd_create("kernel", MFD_CLOEXEC);
  // It stays open: the loader tells libraries apart by path, and addr2line reads it.
  std::string file = fmt::format("/proc/{}/fd/{}", getpid(), descriptor);
  void* library = nullptr;
  std::map<std::string, Function> functions;
};

Module* load(const void* image) {
  const ImageHeader expected;
  require(std::strncmp(static_cast<const char*>(image), expected.magic.data(),
                       expected.magic.size()) == 0,
          "this cubin is not the test harness's; give the harness a cache folder of its own",
          kInvalidImage);
  ImageHeader header;
  std::memcpy(&header, image, sizeof(header));
  require(header.version == expected.version,
          "this kernel was compiled by another version of the test harness; clear its cache",
          kInvalidImage);
  auto* module = new Module;
  const ssize_t written = write(
      module->descriptor, static_cast<const char*>(image) + sizeof(header), header.object_bytes);
  require(written == static_cast<ssize_t>(header.object_bytes), "cannot copy the kernel",
          cuda::kErrorOutOfMemory);
  module->library = dlopen(module->file.c_str(), RTLD_NOW | RTLD_LOCAL);
  if (module->library == nullptr) throw Refusal{kInvalidImage, dlerror()};
  return module;
}

Range image_of(const Entry* entry) {
  dl_find_object object{};
  _dl_find_object(const_cast<Entry*>(entry), &object);
  const auto begin = reinterpret_cast<Address>(object.dlfo_map_start);
  return {begin, reinterpret_cast<Address>(object.dlfo_map_end) - begin};
}

int shared_kibibytes() {
  if (capability() == 80) return 163;
  return capability() == 90 || capability() == 100 ? 227 : 99;
}

void launch(const Function& function, unsigned blocks, unsigned threads, unsigned shared_bytes,
            void** parameters) {
  static int launches = 0;
  require(blocks >= 1 && blocks <= INT32_MAX, "a grid has from 1 to 2^31 - 1 blocks");
  require(threads >= 1 &&
              std::cmp_less_equal(threads, std::min(function.entry->max_threads, kMaxThreads)),
          "a block has from one thread to as many as the kernel's bound");
  require(shared_bytes <= function.max_shared_bytes,
          "the launch has more shared memory than the kernel has opted in to");
  require(function.entry->parameter_bytes <= 32764,
          "a kernel takes up to 32764 bytes of parameters");
  const std::string report = run({
      .kernel = function.name,
      .file = function.module->file,
      .image = image_of(function.entry),
      .entry = function.entry,
      .parameters = parameters,
      .blocks = static_cast<int>(blocks),
      .threads = static_cast<int>(threads),
      .shared_bytes = static_cast<int>(shared_bytes),
      .multiprocessors = num_multiprocessors(),
      .seed = static_cast<u64>(setting("FLASHJIT_HARNESS_SEED", ++launches)),
  });
  if (report.empty()) return;
  // Also printed, since a caller may swallow the error or show only its name.
  fmt::print(stderr, "harness: {}\n", report);
  throw Refusal{kLaunchFailed, report};
}

}  // namespace
}  // namespace fj::harness

namespace flashjit::detail::cuda {

using fj::harness::Function;
using fj::harness::guarded;
using fj::harness::Module;
using fj::harness::require;

Result cuModuleLoadData(Handle* loaded, const void* image) {
  return guarded([&] { *loaded = fj::harness::load(image); });
}

Result cuModuleUnload(Handle loaded) {
  return guarded([module = static_cast<Module*>(loaded)] {
    dlclose(module->library);
    close(module->descriptor);
    delete module;
  });
}

Result cuModuleGetFunction(Handle* function, Handle loaded, const char* name) {
  return guarded([&, module = static_cast<Module*>(loaded)] {
    const auto* entry = static_cast<const fj::harness::Entry*>(
        dlsym(module->library, fmt::format("entry_{}", name).c_str()));
    require(entry != nullptr, "the module has no such kernel", fj::harness::kNotFound);
    *function = &module->functions.emplace(name, Function{module, name, entry}).first->second;
  });
}

Result cuFuncLoad(Handle) { return kSuccess; }

Result cuFuncSetAttribute(Handle function, int attribute, int value) {
  return guarded([&] {
    require(attribute == kFunctionMaxDynamicSharedBytes, "the test harness lacks this attribute");
    require(value >= 0 && value <= fj::harness::shared_kibibytes() * 1024,
            "a block has up to 227 KiB of shared memory, and less on most cards");
    static_cast<Function*>(function)->max_shared_bytes = value;
  });
}

Result cuLaunchKernel(Handle function, unsigned grid_x, unsigned grid_y, unsigned grid_z,
                      unsigned block_x, unsigned block_y, unsigned block_z, unsigned shared_bytes,
                      Handle, void** parameters, void** extra) {
  return guarded([&] {
    require(grid_y == 1 && grid_z == 1 && block_y == 1 && block_z == 1 && extra == nullptr,
            "the test harness runs one-dimensional launches with a list of parameters");
    fj::harness::launch(*static_cast<Function*>(function), grid_x, block_x, shared_bytes,
                        parameters);
  });
}

Result cuLaunchKernelEx(const void* config, Handle function, void** parameters, void** extra) {
  const auto* c = static_cast<const LaunchConfig*>(config);
  if (fj::harness::capability() < 90) {
    return guarded([] { require(false, "only since sm_90 can a kernel start early"); });
  }
  return cuLaunchKernel(function, c->grid_x, c->grid_y, c->grid_z, c->block_x, c->block_y,
                        c->block_z, c->shared_bytes, c->stream, parameters, extra);
}

}  // namespace flashjit::detail::cuda
