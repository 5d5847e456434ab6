#include "cache/store.hpp"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <climits>
#include <ctime>
#include <sstream>
#include <tuple>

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

std::string hex_pattern(int digits) {
  std::string pattern;
  while (digits-- > 0) pattern += "[0123456789abcdef]";
  return pattern;
}

std::set<CacheKey> keys_in(const std::optional<std::string>& list) {
  std::set<CacheKey> keys;
  std::istringstream words(list.value_or(""));
  for (std::string word; words >> word;) {
    if (const std::optional<CacheKey> key = CacheKey::from_hex(word)) keys.insert(*key);
  }
  return keys;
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
  make_directories(entries_folder());
  const std::string bytes = encode_entry(key, entry);
  try {
    replace_file(path_of(key), std::array{std::string_view(bytes)});
  } catch (const PlatformError&) {
    // NFS can report that a rename failed after it has succeeded.
    if (read(key) != entry) throw;
  }
}

void Store::check_writable() const {
  const CacheKey key{static_cast<std::uint64_t>(getpid()),
                     static_cast<std::uint64_t>(std::time(nullptr))};
  write(key, {"trial"});
  unlink(path_of(key).c_str());
}

void Store::mark_used(const CacheKey& key) const {
  utimensat(AT_FDCWD, path_of(key).c_str(), nullptr, 0);
}

std::vector<Store::File> Store::files_like(const std::string& pattern) const {
  std::vector<File> files;
  if (directory_.empty()) return files;
  const auto now = static_cast<double>(std::time(nullptr));
  for (const std::string& path : matching_paths(entries_folder(), "/" + pattern)) {
    struct stat status{};
    if (lstat(path.c_str(), &status) != 0 || !S_ISREG(status.st_mode)) continue;
    const double changed = static_cast<double>(status.st_mtim.tv_sec) +
                           1e-9 * static_cast<double>(status.st_mtim.tv_nsec);
    files.push_back({path,
                     CacheKey::from_hex(path.substr(path.rfind('/') + 1)).value_or(CacheKey{}),
                     status.st_size, now - changed});
  }
  return files;
}

std::vector<Store::File> Store::entries() const {
  std::vector<File> files = files_like(hex_pattern(32));
  std::ranges::sort(files, {},
                    [](const File& file) { return std::tie(file.idle_seconds, file.path); });
  return files;
}

void Store::remove_abandoned_files() const {
  constexpr double kDay = 86400;
  for (const File& file :
       files_like("flashjit-" + hex_pattern(16) + std::string(kUnfinishedSuffix))) {
    if (file.idle_seconds > kDay) unlink(file.path.c_str());
  }
}

std::vector<Store::File> Store::beyond(std::int64_t max_bytes) const {
  const std::set<CacheKey> spared = warmed();
  std::vector<File> surplus;
  std::int64_t bytes = 0;
  for (const File& file : entries()) {
    if (!spared.contains(file.key) && (bytes += file.bytes) > max_bytes) surplus.push_back(file);
  }
  return surplus;
}

std::string Store::warmed_list_path() const { return entries_folder() + "/warmed"; }

std::set<CacheKey> Store::warmed() const {
  return directory_.empty() ? std::set<CacheKey>() : keys_in(read_file(warmed_list_path()));
}

void Store::add_warmed(const std::set<CacheKey>& keys) const {
  update_file(warmed_list_path(), [&](const std::optional<std::string>& listed) {
    std::set<CacheKey> all = keys_in(listed);
    all.insert(keys.begin(), keys.end());
    std::string text;
    for (const CacheKey& key : all) text += key.hex() + "\n";
    return text;
  });
}

}  // namespace flashjit::detail
