#include "cache/store.hpp"

#include <sys/stat.h>
#include <unistd.h>

#include <array>
#include <climits>
#include <ctime>

#include "support/environment.hpp"
#include "support/fail.hpp"
#include "support/file.hpp"
#include "support/log.hpp"

namespace flashjit::detail {
namespace {

std::string default_directory() {
  if (std::string named = environment("FLASHJIT_CACHE_DIR"); !named.empty()) return named;
  // The XDG specification has a relative path ignored.
  if (const std::string base = environment("XDG_CACHE_HOME"); base.starts_with('/')) {
    return base + "/flashjit";
  }
  const std::string home = environment("HOME");
  return home.empty() ? "" : home + "/.cache/flashjit";
}

// Service files and Python pass `~` on unexpanded, and a program may change its working folder.
std::string absolute(const std::string& path) {
  if (path.empty() || path.starts_with('/')) return path;
  if (path == "~" || path.starts_with("~/")) {
    const std::string home = environment("HOME");
    return home.empty() ? "" : home + path.substr(1);
  }
  std::array<char, PATH_MAX> here{};
  if (getcwd(here.data(), here.size()) == nullptr) return path;
  return fmt::format("{}/{}", here.data(), path);
}

}  // namespace

Store::Store(const std::string& directory)
    : directory_(absolute(directory.empty() ? default_directory() : directory)) {}

std::string Store::entries_folder() const { return directory_ + "/kernels-v1"; }

std::string Store::path_of(const CacheKey& key) const {
  return fmt::format("{}/{}", entries_folder(), key.hex());
}

std::optional<CacheEntry> Store::read(const CacheKey& key) const {
  if (directory_.empty()) return std::nullopt;
  const std::optional<std::string> bytes = read_file(path_of(key));
  if (!bytes) return std::nullopt;
  std::optional<CacheEntry> entry = decode_entry(key, *bytes);
  if (!entry) log(LogLevel::info, "the cache entry '{}' is damaged", path_of(key));
  return entry;
}

void Store::write(const CacheKey& key, const CacheEntry& entry) const {
  if (directory_.empty()) fail<PlatformError>("there is no cache folder, as HOME is not set");
  make_private_directories(entries_folder());
  const std::string bytes = encode_entry(key, entry);
  try {
    replace_file(path_of(key), std::array{std::string_view(bytes)});
  } catch (const PlatformError&) {
    // NFS can report that a rename failed after it has succeeded.
    if (!read(key)) throw;
  }
}

void Store::check_writable() const {
  const CacheKey key{static_cast<std::uint64_t>(getpid()),
                     static_cast<std::uint64_t>(std::time(nullptr))};
  write(key, {"trial"});
  unlink(path_of(key).c_str());
}

void Store::remove_abandoned_files() const {
  constexpr std::time_t kDay = 86400;
  if (directory_.empty()) return;
  const std::string pattern = fmt::format("/*{}", kUnfinishedSuffix);
  for (const std::string& path : matching_paths(entries_folder(), pattern)) {
    struct stat status{};
    if (lstat(path.c_str(), &status) == 0 && std::time(nullptr) - status.st_mtime > kDay) {
      unlink(path.c_str());
    }
  }
}

}  // namespace flashjit::detail
