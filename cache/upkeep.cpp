#include "cache/upkeep.hpp"

#include <unistd.h>

#include <algorithm>
#include <cctype>
#include <cerrno>
#include <charconv>
#include <cmath>
#include <system_error>

#include "support/environment.hpp"
#include "support/fail.hpp"
#include "support/text.hpp"

namespace flashjit {
namespace detail {
namespace {

std::int64_t parse_size(std::string_view what, std::string_view text) {
  constexpr double kUnlimited = 0x1p62;
  std::string word = lower_case(text);
  std::erase_if(word, [](unsigned char c) { return std::isspace(c) != 0; });
  if (word == "none") return static_cast<std::int64_t>(kUnlimited);
  double number = -1;
  const char* end = std::from_chars(word.data(), word.data() + word.size(), number).ptr;
  std::string_view unit = end;
  if (const auto power = std::string_view("kmgt").find(*end); power != std::string_view::npos) {
    number = std::ldexp(number, 10 * static_cast<int>(power + 1));
    unit.remove_prefix(unit.substr(1) == "i" || unit.substr(1) == "ib" ? 2 : 1);
  }
  if (!(number >= 0) || (!unit.empty() && unit != "b")) {
    fail("{} is '{}'; expected a size such as 500M or 2G, or none", what, text);
  }
  return static_cast<std::int64_t>(std::min(number, kUnlimited));
}

/// The assembler's report has a line "Compiling entry function 'forward' for 'sm_90a'" for each.
std::string describe(const CacheEntry& entry) {
  constexpr std::string_view kMark = "entry function '";
  constexpr std::string_view kJoint = "' for '";
  const std::string& log = entry.log;
  std::string names;
  std::string arch;
  for (auto at = log.find(kMark); at != std::string::npos; at = log.find(kMark, at)) {
    at += kMark.size();
    const std::size_t joint = log.find(kJoint, at);
    if (joint == std::string::npos) break;
    names += log.substr(at, joint - at) + ", ";
    at = joint + kJoint.size();
    arch = log.substr(at, log.find('\'', at) - at) + ", ";
  }
  return names + arch + entry.compiler;
}

/// False if it has gone already, as it may when two processes prune.
bool remove_file(const std::string& path) {
  if (unlink(path.c_str()) == 0) return true;
  if (errno == ENOENT || errno == ENOTDIR) return false;
  fail<PlatformError>("cannot remove '{}': {}", path, std::generic_category().message(errno));
}

void remove_entry(const Store::File& file, Removed& removed) {
  if (!remove_file(file.path)) return;
  ++removed.kernels;
  removed.bytes += file.bytes;
}

}  // namespace

std::int64_t cache_limit() {
  const std::string text = environment("FLASHJIT_CACHE_LIMIT");
  return parse_size("FLASHJIT_CACHE_LIMIT", text.empty() ? "1G" : text);
}

std::vector<CachedKernel> inspect_kernels(const Store& store) {
  using State = CachedKernel::State;
  std::set<CacheKey> warmed = store.warmed();
  std::vector<CachedKernel> kernels;
  for (const Store::File& file : store.entries()) {
    const std::optional<CacheEntry> entry = store.read(file.key);
    kernels.push_back({file.key.hex(), entry ? State::intact : State::damaged,
                       entry ? describe(*entry) : "", file.bytes, std::max(file.idle_seconds, 0.0),
                       warmed.erase(file.key) > 0});
  }
  for (const CacheKey& key : warmed) {
    kernels.push_back({.key = key.hex(), .state = State::missing, .warmed = true});
  }
  return kernels;
}

}  // namespace detail

Removed prune_cache(const std::string& cache_dir, const PruneOptions& options) {
  using namespace detail;
  const std::int64_t max_bytes = options.max_size.empty()
                                     ? cache_limit()
                                     : parse_size("the size to prune to", options.max_size);
  const double max_idle = options.max_idle_seconds.value_or(HUGE_VAL);
  if (!(max_idle >= 0)) fail("the age to prune at is {} s; expected 0 or more", max_idle);
  const Store store(cache_dir);
  const std::set<CacheKey> warmed = store.warmed();
  Removed removed;
  store.remove_abandoned_files();
  for (const Store::File& file : store.entries()) {
    const bool stale = std::max(file.idle_seconds, 0.0) >= max_idle && !warmed.contains(file.key);
    if (stale || !store.read(file.key)) remove_entry(file, removed);
  }
  for (const Store::File& file : store.beyond(max_bytes)) remove_entry(file, removed);
  return removed;
}

Removed clear_cache(const std::string& cache_dir) {
  const detail::Store store(cache_dir);
  Removed removed;
  store.remove_abandoned_files();
  if (!store.warmed().empty()) detail::remove_file(store.warmed_list_path());
  for (const detail::Store::File& file : store.entries()) detail::remove_entry(file, removed);
  return removed;
}

}  // namespace flashjit
