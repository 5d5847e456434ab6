#include "flashjit/platform.hpp"

#include <dlfcn.h>
#include <sys/stat.h>

#include <algorithm>

#include "cache/store.hpp"
#include "flashjit/error.hpp"
#include "flashjit/log.hpp"
#include "runtime/cuda/nvrtc.hpp"
#include "support/file.hpp"
#include "tests/cache/sandbox.hpp"

namespace flashjit::test {
namespace {

using doctest::Contains;

KernelSource small_kernel() {
  KernelSource unit;
  unit.name = "small";
  unit.headers["folder/twice.cuh"] = "constexpr float twice(float x) { return 2 * x; }";
  unit.source = R"(#include "folder/twice.cuh"
extern "C" __global__ void small(float4* x) { x->x = twice(exp2f(x->y)); })";
  return unit;
}

TEST_CASE("a kernel's key covers its source, its headers and the architecture") {
  const auto key = [](const KernelSource& unit) { return detail::nvrtc::key_of(unit, "sm_90a"); };
  KernelSource unit = small_kernel();
  CHECK(key(unit) == key(small_kernel()));
  CHECK(key(unit) != detail::nvrtc::key_of(unit, "sm_80"));
  SUBCASE("source") { unit.source += ' '; }
  SUBCASE("header") { unit.headers.begin()->second += ' '; }
  SUBCASE("one more header") { unit.headers["other.cuh"] = ""; }
  CHECK(key(unit) != key(small_kernel()));
}

TEST_CASE("a compiled kernel comes back from the disk with its report") {
  const Sandbox sandbox;
  const CompiledKernel cold = compile(small_kernel(), "sm_90a", sandbox.path());
  const CompiledKernel warm = compile(small_kernel(), "sm_90a", sandbox.path());
  CHECK(cold.cubin.starts_with("\177ELF"));
  CHECK(cold.compiler.starts_with("NVRTC 1"));
  CHECK(contains(cold.log, "Used " + std::to_string(cold.registers) + " registers"));
  CHECK(cold.spill_bytes == 0);
  CHECK_FALSE(cold.cached);
  CHECK(warm.cached);
  CHECK(warm.cubin == cold.cubin);
  CHECK(warm.log == cold.log);
}

TEST_CASE("the compiler shares no state with other users of NVRTC in the process") {
  const detail::nvrtc::Library& own = detail::nvrtc::library();
  const std::string soname = "libnvrtc.so." + std::to_string(own.release.major);
  for (const std::string& name : {own.path, soname}) {
    void* const shared = dlopen(name.c_str(), RTLD_NOW | RTLD_LOCAL);
    REQUIRE(shared != nullptr);
    CHECK(dlsym(shared, "nvrtcCompileProgram") != reinterpret_cast<void*>(own.compile));
  }
}

TEST_CASE("spills are reported") {
  const Sandbox sandbox;
  KernelSource unit;
  unit.name = "spills";
  unit.source = R"(extern "C" __global__ __launch_bounds__(1024, 2) void spills(volatile float* x) {
  float held[64];
  for (int i = 0; i < 64; ++i) held[i] = x[i];
  for (int i = 0; i < 64; ++i) x[i] = held[63 - i];
})";
  const CompiledKernel kernel = compile(unit, "sm_90a", sandbox.path());
  CHECK(kernel.spill_bytes > 0);
  CHECK(contains(kernel.log, " " + std::to_string(kernel.spill_bytes) + " bytes spill stores"));
}

TEST_CASE("a kernel or an architecture that does not compile is refused with the reason") {
  const Sandbox sandbox;
  KernelSource unit = small_kernel();
  for (const char* arch : {"compute_90a", "sm_90a -G", "", "sm_12"}) {
    CHECK_THROWS_WITH_AS(compile(unit, arch, sandbox.path()), Contains("such as sm_90a"),
                         InvalidArgument);
  }
  unit.source += "int broken = nowhere;";
  CHECK_THROWS_WITH_AS(compile(unit, "sm_90a", sandbox.path()), Contains("nowhere"), InternalError);
}

TEST_CASE("the diagnosis covers every component and says how to mend a cache") {
  const Sandbox sandbox;
  const auto finding = [](const std::vector<Finding>& findings, std::string_view component) {
    const auto place = std::ranges::find(findings, component, &Finding::component);
    REQUIRE(place != findings.end());
    return *place;
  };
  const std::vector<Finding> findings = diagnose(sandbox.path());
  for (const char* component : {"driver", "gpu", "nvrtc", "nccl", "llvm", "cache"}) {
    CHECK_FALSE(finding(findings, component).detail.empty());
  }
  CHECK(finding(findings, "nvrtc").usable);
  CHECK(finding(findings, "cache").usable);
  CHECK(detail::matching_paths(sandbox.path(), "/*/*").empty());

  detail::write_file(sandbox.path() + "/file", {});
  const Finding blocked = finding(diagnose(sandbox.path() + "/file"), "cache");
  CHECK_FALSE(blocked.usable);
  CHECK(contains(blocked.detail, "set FLASHJIT_CACHE_DIR"));
}

TEST_CASE("a read-only cache is usable") {
  const Sandbox sandbox;
  const detail::Store store(sandbox.path());
  store.write({1, 2}, {"binary"});
  for (const std::string& folder : {store.directory(), store.entries_folder()}) {
    REQUIRE(chmod(folder.c_str(), 0555) == 0);
  }
  Child([&] {
    setenv("FLASHJIT_NVRTC", "absent.so", 1);
    if (!become_ordinary_user()) return false;
    const Finding cache = diagnose(sandbox.path()).back();
    return cache.usable && contains(cache.detail, "read-only") &&
           !diagnose(sandbox.path() + "/absent").back().usable;
  }).finish();
  for (const std::string& folder : {store.directory(), store.entries_folder()}) {
    chmod(folder.c_str(), 0700);
  }
}

TEST_CASE("a program that asks for no log hears of a slow kernel, unless it asks for silence" *
          doctest::test_suite("without_log") * doctest::skip()) {
  const Sandbox sandbox;
  detail::Store(sandbox.path())
      .write(detail::nvrtc::key_of(small_kernel(), "sm_90a"),
             {"binary", "NVRTC 12.6", "(C7514) Potential Performance Loss: it is serialized"});
  const auto printed = [&](bool silenced) {
    return Child([&] {
             setenv("FLASHJIT_NO_COMPILE", "1", 1);
             if (silenced) set_log(LogLevel::off);
             return compile(small_kernel(), "sm_90a", sandbox.path()).cached;
           })
        .finish();
  };
  CHECK(contains(printed(false), "upgrade NVRTC"));
  CHECK(printed(true) == "");
}

TEST_CASE("a file is written whole or not at all") {
  const Sandbox sandbox;
  const std::string path = sandbox.path() + "/out";
  using Pieces = std::array<std::string_view, 2>;
  detail::write_file(path, Pieces{"old ", "text"});
  REQUIRE(chmod(path.c_str(), 0600) == 0);
  const std::string printed = Child([&] {
                                limit_file_size(10);
                                try {
                                  detail::write_file(path, Pieces{"far too ", "much text"});
                                } catch (const PlatformError& error) {
                                  return std::fputs(error.what(), stderr) >= 0;
                                }
                                return false;
                              }).finish();
  CHECK(contains(printed, path));
  CHECK(detail::read_file(path).value() == "old text");
  CHECK(detail::matching_paths(sandbox.path(), "/*").size() == 1);

  SUBCASE("through a link, keeping its permissions") {
    const std::string link = sandbox.path() + "/link";
    REQUIRE(symlink("out", link.c_str()) == 0);
    detail::write_file(link, Pieces{"new ", "text"});
    CHECK(detail::read_file(path).value() == "new text");
    struct stat status{};
    REQUIRE(stat(path.c_str(), &status) == 0);
    CHECK((status.st_mode & 0777) == 0600);
  }
  SUBCASE("not into a missing folder, nor over a folder") {
    CHECK_THROWS_WITH(detail::write_file(sandbox.path() + "/no/out", {}), Contains("No such file"));
    CHECK_THROWS_WITH(detail::write_file(sandbox.path(), {}), Contains("Is a directory"));
  }
}

}  // namespace
}  // namespace flashjit::test
