#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <set>

#include <fmt/core.h>

#include "cache/upkeep.hpp"
#include "flashjit/error.hpp"
#include "runtime/cuda/nvrtc.hpp"
#include "runtime/warming/warm.hpp"
#include "support/quote.hpp"

namespace flashjit {
namespace detail {
namespace {

std::string shell_word(std::string_view text) {
  std::string word = "'";
  for (const char c : text) word += c == '\'' ? std::string("'\\''") : std::string(1, c);
  return word + "'";
}

std::string how_to_rebuild(const Store& store) {
  return fmt::format(
      "`flashjit warm {1} --output {0}` (after `flashjit cache clear --cache-dir {0}`, if the old "
      "kernels are to go)",
      shell_word(store.directory()), shell_word(warmed_path(store)));
}

/// The keys that this release's plans of the warmed variants look for.
std::set<CacheKey> keys_wanted(const Manifest& warmed, const std::vector<Choice>& choices) {
  std::set<CacheKey> keys;
  for (const std::string& arch : warmed.architectures) {
    for (const Request& request : warmed.requests) {
      try {
        for (const auto& job : kernels_of({{arch}, {request}}, choices)) keys.insert(job.first);
      } catch (const InvalidArgument&) {
        // It may have been warmed for the other architectures alone.
      }
    }
  }
  return keys;
}

/// Only keys that this release does not know show another's work: after `clear`, or several runs
/// for different architectures, the manifest names more than this release itself has warmed.
void check_release(const Store& store, const std::vector<Choice>& choices,
                   CacheContents& contents) {
  const Manifest manifest = read_warmed(store);
  const std::set<CacheKey> listed = store.warmed();
  if (listed.empty()) return;
  std::set<CacheKey> wanted = keys_wanted(manifest, choices);
  if (std::ranges::includes(wanted, listed)) return;
  const std::size_t all = wanted.size();
  std::erase_if(wanted, [&](const CacheKey& key) {
    return listed.contains(key) || access(store.path_of(key).c_str(), F_OK) == 0;
  });
  if (wanted.empty()) return;
  for (const CacheKey& key : wanted) {
    contents.kernels.push_back(
        {.key = key.hex(), .state = CachedKernel::State::missing, .warmed = true});
  }
  contents.problems.push_back(fmt::format(
      "another release of flashjit warmed this folder, so it lacks {} of the {} kernels that this "
      "one needs for its variants; rebuild it with {}",
      wanted.size(), all, how_to_rebuild(store)));
}

void check_driver(const Store& store, CacheContents& contents) {
  for (const CacheKey& key : store.warmed()) {
    const std::optional<CacheEntry> entry = store.read(key);
    if (!entry || nvrtc::loadable(*entry)) continue;
    contents.problems.push_back(fmt::format(
        "this machine's driver cannot load the kernels that were warmed with {}; upgrade the "
        "driver, or rebuild the folder with an NVRTC of the driver's major version: {}",
        in_quotes(entry->compiler), how_to_rebuild(store)));
    return;
  }
}

}  // namespace
}  // namespace detail

CacheContents inspect_cache(const std::string& cache_dir) {
  using namespace detail;
  const Store store(cache_dir);
  CacheContents contents{store.directory(), inspect_kernels(store)};
  if (store.directory().empty()) return contents;
  // The usual cache is made on first use, but one that is named is expected to be there.
  if (access(store.directory().c_str(), F_OK) != 0 && !cache_dir.empty()) {
    contents.problems.push_back(fmt::format("there is no folder '{}'", store.directory()));
  } else if (access(store.entries_folder().c_str(), R_OK | X_OK) != 0 && errno != ENOENT) {
    contents.problems.push_back(fmt::format("'{}' cannot be read", store.entries_folder()));
  }
  const auto note_failure = [&](const auto& check) {
    try {
      check();
    } catch (const Error& error) {
      contents.problems.emplace_back(error.what());
    }
  };
  Choices choices;
  note_failure([&] {
    choices = read_choices(tuning_path(store.directory()));
    contents.problems.insert(contents.problems.end(), choices.refusals.begin(),
                             choices.refusals.end());
    for (const Choice& choice : choices.usable) {
      contents.tuned.push_back(choice.str());
      note_failure([&] { (void)kernels_of({{choice.arch}, {choice.request}}, {}); });
    }
  });
  note_failure([&] { check_release(store, choices.usable, contents); });
  check_driver(store, contents);
  return contents;
}

}  // namespace flashjit
