// NVRTC behind the cache: which stored kernels serve, and what their reports say.
#include <algorithm>
#include <cstdlib>
#include <set>

#include "flashjit/platform.hpp"
#include "runtime/cuda/nvrtc.hpp"
#include "support/fork.hpp"
#include "support/log.hpp"
#include "support/stopwatch.hpp"

namespace flashjit {
namespace detail::nvrtc {
namespace {

/// The greatest number that the assembler's report has just before `suffix`.
int greatest_before(const std::string& log, std::string_view suffix) {
  int greatest = 0;
  for (auto end = log.find(suffix, 1); end != std::string::npos; end = log.find(suffix, end + 1)) {
    const std::size_t start = log.find_last_not_of("0123456789", end - 1) + 1;
    if (start < end) greatest = std::max(greatest, std::atoi(&log[start]));
  }
  return greatest;
}

/// The assembler writes "(C7514) Potential Performance Loss: <what> due to <why>".
std::string slowdown_in(const std::string& log) {
  constexpr std::string_view kMark = "Potential Performance Loss";
  const std::size_t mark = log.find(kMark);
  if (mark == std::string::npos) return {};
  const std::size_t start = log.find_last_of("(\n", mark);
  const std::size_t from = start != std::string::npos && log[start] == '(' ? start : mark;
  const std::size_t end = std::min(log.find('\n', mark), log.find(" due to ", mark));
  return log.substr(from, end - from);
}

/// Only a slow kernel is worth opening NVRTC for. Throws PlatformError if there is none.
bool improvable(const CacheEntry& entry) {
  return !slowdown_in(entry.log).empty() && library().release > Release::of(entry);
}

/// Once for each compiler and kind of kernel, however many variants it concerns.
void warn_of_slowdown(const CacheEntry& entry, const std::string& name) {
  const std::string slowdown = slowdown_in(entry.log);
  if (slowdown.empty()) return;
  static Mutex mutex;
  auto& told = once([] { return std::set<std::pair<std::string, std::string>>(); });
  if (const std::lock_guard lock(mutex); !told.emplace(entry.compiler, name).second) return;
  const std::string cure =
      Release::of(entry) < kRecommended
          ? fmt::format("The cure is {} or later: {}", kRecommended.name(), how_to_upgrade())
          : "Let `flashjit tune` look for a configuration that avoids it, or " + how_to_upgrade();
  warn_unless_silenced(fmt::format(
      "{} has made the kernel '{}' slower than it should be: {}. {}. The next plan that may "
      "compile, or `flashjit warm`, then replaces the kernel",
      entry.compiler, name, slowdown, cure));
}

}  // namespace

Report::Report(const std::string& log)
    : registers(greatest_before(log, " registers")),
      spill_bytes(greatest_before(log, " bytes spill stores")),
      slowdown(slowdown_in(log)) {}

bool loadable(const CacheEntry& entry) {
  const std::optional<Release> release = Release::of(entry);
  return release && driver_can_load(release->major);
}

Cache::Found find_or_compile_quietly(Cache& cache, const KernelSource& unit,
                                     std::string_view arch) {
  return cache.get(
      key_of(unit, arch), unit.name, [&] { return nvrtc::compile(unit, arch); }, loadable,
      improvable);
}

Cache::Found find_or_compile(Cache& cache, const KernelSource& unit, std::string_view arch) {
  Cache::Found found = find_or_compile_quietly(cache, unit, arch);
  warn_of_slowdown(*found.entry, unit.name);
  return found;
}

}  // namespace detail::nvrtc

CompiledKernel compile(const KernelSource& unit, std::string_view arch,
                       const std::string& cache_dir) {
  const detail::Stopwatch watch;
  detail::Cache cache(cache_dir);
  const auto [entry, origin] = detail::nvrtc::find_or_compile(cache, unit, arch);
  const detail::nvrtc::Report report(entry->log);
  return {.cubin = entry->binary,
          .compiler = entry->compiler,
          .log = entry->log,
          .registers = report.registers,
          .spill_bytes = report.spill_bytes,
          .seconds = watch.seconds(),
          .cached = origin != detail::Cache::Origin::compiler};
}

}  // namespace flashjit
