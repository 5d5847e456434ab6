#include <algorithm>
#include <cstdlib>

#include "flashjit/platform.hpp"
#include "runtime/cuda/nvrtc.hpp"
#include "support/stopwatch.hpp"

namespace flashjit {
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

}  // namespace

CompiledKernel compile(const KernelSource& unit, std::string_view arch,
                       const std::string& cache_dir) {
  const detail::Stopwatch watch;
  detail::Cache cache(cache_dir);
  const auto [entry, origin] = detail::nvrtc::find_or_compile(cache, unit, arch);
  return {.cubin = entry->binary,
          .compiler = entry->compiler,
          .log = entry->log,
          .registers = greatest_before(entry->log, " registers"),
          .spill_bytes = greatest_before(entry->log, " bytes spill stores"),
          .seconds = watch.seconds(),
          .cached = origin != detail::Cache::Origin::compiler};
}

}  // namespace flashjit
