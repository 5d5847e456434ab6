#include "cache/cache.hpp"

#include <fcntl.h>
#include <sys/stat.h>

#include <algorithm>
#include <atomic>
#include <list>
#include <thread>
#include <vector>

#include "flashjit/error.hpp"
#include "support/file.hpp"
#include "tests/cache/sandbox.hpp"

namespace flashjit::test {
namespace {

using detail::Cache;
using detail::CacheEntry;
using detail::CacheKey;
using Origin = Cache::Origin;

CacheKey key_for(int number) { return {7, static_cast<std::uint64_t>(number)}; }

CacheEntry entry_for(int number) {
  return {std::string(5000, static_cast<char>(number)) + "end", "compiler 1.0", "a log"};
}

/// Gets a kernel, and throws unless it is the right one.
Origin fetch(Cache& cache, int number, const std::function<void()>& while_compiling = [] {}) {
  const Cache::Found found = cache.get(key_for(number), "kernel", [&] {
    while_compiling();
    return entry_for(number);
  });
  const CacheEntry expected = entry_for(number);
  if (found.entry->binary != expected.binary || found.entry->compiler != expected.compiler ||
      found.entry->log != expected.log) {
    throw Error("the cache gave a wrong entry");
  }
  return found.origin;
}

Origin fetch_anew(const std::string& folder, int number) {
  Cache cache(folder);
  return fetch(cache, number);
}

void overwrite(const std::string& path, std::string_view bytes) {
  detail::replace_file(path, {&bytes, 1});
}

std::size_t count_files(const Sandbox& sandbox) {
  return detail::matching_paths(sandbox.path(), "/*/*").size();
}

TEST_CASE("a kernel comes from the compiler once, then from memory or the disk") {
  const Sandbox sandbox;
  Cache first(sandbox.path() + "/new/folder");
  Cache second(sandbox.path() + "/new/folder");
  CHECK(fetch(first, 1) == Origin::compiler);
  CHECK(fetch(first, 1) == Origin::memory);
  CHECK(fetch(second, 1) == Origin::disk);
  CHECK(fetch(second, 2) == Origin::compiler);
  CHECK(first.statistics().compiled == 1);
  CHECK(first.statistics().from_memory == 1);
  CHECK(second.statistics().from_disk == 1);

  struct stat status{};
  REQUIRE(stat(first.directory().c_str(), &status) == 0);
  CHECK((status.st_mode & 0777) == 0700);
}

TEST_CASE("a key depends on where its parts divide") {
  using Parts = std::array<std::string_view, 2>;
  CHECK(CacheKey::of(Parts{"ab", "c"}) == CacheKey::of(Parts{"ab", "c"}));
  CHECK(CacheKey::of(Parts{"ab", "c"}) != CacheKey::of(Parts{"a", "bc"}));
  CHECK(CacheKey::of(Parts{"ab", "c"}) != CacheKey::of(Parts{"ab", "d"}));
}

TEST_CASE("no entry with a changed, missing or extra byte is accepted") {
  const std::string bytes = encode_entry(key_for(1), {"binary", "compiler", "log"});
  REQUIRE(decode_entry(key_for(1), bytes));
  CHECK_FALSE(decode_entry(key_for(2), bytes));
  CHECK_FALSE(decode_entry(key_for(1), bytes + '\0'));
  for (std::size_t i = 0; i < bytes.size(); ++i) {
    std::string changed = bytes;
    changed[i] ^= 1;
    CHECK_FALSE(decode_entry(key_for(1), changed));
    CHECK_FALSE(decode_entry(key_for(1), bytes.substr(0, i)));
  }
}

TEST_CASE("a damaged entry is a miss and is rebuilt") {
  const Sandbox sandbox;
  fetch_anew(sandbox.path(), 1);
  const std::string path = Cache(sandbox.path()).path_of(key_for(1));
  const std::string whole = detail::read_file(path).value();
  std::string changed = whole;
  changed[whole.size() / 2] ^= 1;
  for (const std::string& damaged : {std::string(), whole.substr(0, whole.size() / 2), changed}) {
    overwrite(path, damaged);
    CHECK(fetch_anew(sandbox.path(), 1) == Origin::compiler);
    CHECK(fetch_anew(sandbox.path(), 1) == Origin::disk);
  }
}

TEST_CASE("an entry that the caller cannot use is replaced") {
  const Sandbox sandbox;
  const auto get = [&](const char* compiler) {
    const auto compile = [&] { return CacheEntry{"binary", compiler}; };
    const auto usable = [&](const CacheEntry& entry) { return entry.compiler == compiler; };
    return Cache(sandbox.path()).get(key_for(1), "kernel", compile, usable).origin;
  };
  CHECK(get("new") == Origin::compiler);
  CHECK(get("old") == Origin::compiler);
  CHECK(get("old") == Origin::disk);
}

TEST_CASE("a failed compile is reported and not remembered") {
  const Sandbox sandbox;
  Cache cache(sandbox.path());
  CHECK_THROWS_WITH(fetch(cache, 1, [] { throw Error("no good"); }), "no good");
  CHECK(fetch(cache, 1) == Origin::compiler);
}

TEST_CASE("threads compile each kernel once, even through different caches") {
  const Sandbox sandbox;
  std::array caches{Cache(sandbox.path()), Cache(sandbox.path())};
  std::atomic<int> compiles = 0;
  std::vector<std::thread> threads;
  threads.reserve(8);
  for (int thread = 0; thread < 8; ++thread) {
    threads.emplace_back([&, thread] {
      for (int i = 0; i < 3; ++i) {
        fetch(caches[thread % 2], (thread + i) % 3, [&] {
          ++compiles;
          usleep(20000);
        });
      }
    });
  }
  for (std::thread& thread : threads) thread.join();
  CHECK(compiles == 3);
}

TEST_CASE("a slow compile does not hold up another kernel") {
  const Sandbox sandbox;
  Cache cache(sandbox.path());
  fetch(cache, 1, [&] { std::thread([&] { fetch(cache, 2); }).join(); });
  CHECK(cache.statistics().compiled == 2);
}

TEST_CASE("sixteen processes fill one empty cache") {
  constexpr int kRounds = 60;
  const Sandbox sandbox;
  std::list<Child> children;
  for (int child = 0; child < 16; ++child) {
    children.emplace_back([&] {
      raise(SIGSTOP);
      Cache cache(sandbox.path());
      for (int round = 0; round < kRounds; ++round) fetch(cache, round, [] { usleep(500); });
      return true;
    });
  }
  for (Child& child : children) REQUIRE(WIFSTOPPED(child.wait()));
  for (Child& child : children) child.resume();
  for (Child& child : children) CHECK(child.finish() == "");
  CHECK(count_files(sandbox) == kRounds);
  for (int round = 0; round < kRounds; ++round) {
    CHECK(fetch_anew(sandbox.path(), round) == Origin::disk);
  }
}

TEST_CASE("a process that is paused or killed while it compiles holds up no other") {
  for (const int signal : {SIGSTOP, SIGKILL}) {
    const Sandbox sandbox;
    Child other([&] {
      Cache cache(sandbox.path());
      return fetch(cache, 1, [&] { raise(signal); }) == Origin::compiler;
    });
    REQUIRE_FALSE(WIFEXITED(other.wait()));
    CHECK(fetch_anew(sandbox.path(), 1) == Origin::compiler);
    if (signal == SIGSTOP) {
      other.resume();
      CHECK(other.finish() == "");
    }
    CHECK(fetch_anew(sandbox.path(), 1) == Origin::disk);
    CHECK(count_files(sandbox) == 1);
  }
}

TEST_CASE("what a writer that was killed left behind is removed a day later") {
  const Sandbox sandbox;
  Child killed([&] {
    limit_file_size(100);
    std::signal(SIGXFSZ, [](int) { raise(SIGKILL); });
    return fetch_anew(sandbox.path(), 1) == Origin::compiler;
  });
  REQUIRE(WIFSIGNALED(killed.wait()));
  const std::string left = detail::matching_paths(sandbox.path(), "/*/*").at(0);

  Child([&] { return fetch_anew(sandbox.path(), 1) == Origin::compiler; }).finish();
  CHECK(detail::read_file(left));
  const std::array<timespec, 2> long_ago{};
  REQUIRE(utimensat(AT_FDCWD, left.c_str(), long_ago.data(), 0) == 0);
  fetch_anew(sandbox.path(), 2);
  CHECK_FALSE(detail::read_file(left));
  CHECK(count_files(sandbox) == 2);
}

TEST_CASE("a cache that cannot be written works from memory, with one warning") {
  const Sandbox sandbox;
  std::string folder = sandbox.path();
  std::string cause;
  std::function<bool()> spoil = [] { return true; };
  SUBCASE("no home") {
    folder = "";
    cause = "HOME is not set";
    spoil = [] { return clearenv() == 0; };
  }
  SUBCASE("read-only") {
    cause = "Permission denied";
    spoil = [&] { return chmod(folder.c_str(), 0555) == 0 && become_ordinary_user(); };
  }
  SUBCASE("full") {
    cause = "File too large";
    spoil = [] {
      limit_file_size(100);
      return true;
    };
  }
  SUBCASE("a file in its place") {
    folder += "/file";
    cause = "Not a directory";
    overwrite(folder, "text");
  }
  const std::string printed = Child([&] {
                                return spoil() && fetch_anew(folder, 1) == Origin::compiler &&
                                       fetch_anew(folder, 2) == Origin::compiler &&
                                       fetch_anew(folder, 1) == Origin::memory;
                              }).finish();
  INFO(printed);
  CHECK(std::ranges::count(printed, '\n') == 1);
  CHECK(contains(printed, cause));
  CHECK(contains(printed, "FLASHJIT_CACHE_DIR"));
  CHECK(count_files(sandbox) == 0);
}

TEST_CASE("the folder is the option, else the first of three variables") {
  Child([] {
    const auto chosen = [](const char* name, const char* value) {
      setenv(name, value, 1);
      return Cache("").directory();
    };
    return clearenv() == 0 && chdir("/") == 0 && chosen("HOME", "/a") == "/a/.cache/flashjit" &&
           chosen("XDG_CACHE_HOME", "relative") == "/a/.cache/flashjit" &&
           chosen("XDG_CACHE_HOME", "/b") == "/b/flashjit" &&
           chosen("FLASHJIT_CACHE_DIR", "~/c") == "/a/c" && Cache("/d").directory() == "/d" &&
           Cache("e").directory().starts_with('/');
  }).finish();
}

TEST_CASE("FLASHJIT_NO_COMPILE turns a miss into an error") {
  const Sandbox sandbox;
  fetch_anew(sandbox.path(), 1);
  setenv("FLASHJIT_NO_COMPILE", "True\r", 1);
  CHECK(fetch_anew(sandbox.path(), 1) == Origin::disk);
  CHECK_THROWS_WITH_AS(fetch_anew(sandbox.path(), 2),
                       doctest::Contains("FLASHJIT_NO_COMPILE forbids"), PlatformError);
  setenv("FLASHJIT_NO_COMPILE", "maybe", 1);
  CHECK_THROWS_WITH(fetch_anew(sandbox.path(), 2),
                    "FLASHJIT_NO_COMPILE is 'maybe'; expected 1 or 0");
  unsetenv("FLASHJIT_NO_COMPILE");
}

}  // namespace
}  // namespace flashjit::test
