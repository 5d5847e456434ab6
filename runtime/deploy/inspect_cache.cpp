#include <unistd.h>

#include <cerrno>

#include <fmt/core.h>

#include "cache/upkeep.hpp"
#include "flashjit/error.hpp"
#include "runtime/deploy/warm.hpp"
#include "support/file.hpp"

namespace flashjit {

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
  note_failure([&] {
    const Choices choices = read_choices(tuning_path(store.directory()));
    contents.problems.insert(contents.problems.end(), choices.refusals.begin(),
                             choices.refusals.end());
    for (const Choice& choice : choices.usable) {
      contents.tuned.push_back(choice.str());
      note_failure([&] { (void)kernels_of({{choice.arch}, {choice.request}}, {}); });
    }
  });
  note_failure([&] {
    const std::string path = warmed_path(store);
    if (const auto text = read_if_present(path)) (void)read_manifest(*text, path);
  });
  return contents;
}

}  // namespace flashjit
