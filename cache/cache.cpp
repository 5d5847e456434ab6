#include "cache/cache.hpp"

#include <unistd.h>

#include <map>
#include <mutex>
#include <set>

#include "cache/store.hpp"
#include "cache/upkeep.hpp"
#include "support/environment.hpp"
#include "support/fail.hpp"
#include "support/fork.hpp"
#include "support/log.hpp"
#include "support/stopwatch.hpp"

namespace flashjit::detail {
namespace {

using SharedEntry = std::shared_ptr<const CacheEntry>;

/// What all the caches of this process that use one folder share about one key.
struct Turn {
  std::mutex mutex;     // held while the entry is looked for and compiled
  SharedEntry unsaved;  // what the disk refused to take
};

class Process {
 public:
  static Process& instance() {
    return once([] { return Process(); });
  }

  /// A turn is held while the log is called, so a fork cannot wait for it: a child takes new ones.
  Turn& turn(const std::string& path) {
    const std::lock_guard lock(mutex_);
    return turns_[{getpid(), path}];
  }

  bool first_write(const std::string& directory) { return first(written_, directory); }
  bool first_failure(const std::string& directory) { return first(failed_, directory); }

 private:
  bool first(std::set<std::string>& seen, const std::string& directory) {
    const std::lock_guard lock(mutex_);
    return seen.insert(directory).second;
  }

  Mutex mutex_;
  std::map<std::pair<pid_t, std::string>, Turn> turns_;
  std::set<std::string> written_;
  std::set<std::string> failed_;
};

bool save(const Store& store, const CacheKey& key, const CacheEntry& entry,
          std::int64_t max_bytes) {
  Process& process = Process::instance();
  if (process.first_write(store.directory())) store.remove_abandoned_files();
  try {
    store.write(key, entry);
    for (const Store::File& file : store.beyond(max_bytes)) {
      if (file.key != key) unlink(file.path.c_str());
    }
    return true;
  } catch (const PlatformError& error) {
    if (process.first_failure(store.directory())) {
      log(LogLevel::warning,
          "{}. Kernels are kept in memory only; set FLASHJIT_CACHE_DIR to a writable folder",
          error.what());
    }
    return false;
  }
}

SharedEntry compile_entry(const Store& store, const CacheKey& key, std::string_view name,
                          const std::function<CacheEntry()>& compile) {
  if (!may_compile()) {
    fail<CompileForbidden>(
        "the kernel '{}' ({}) is not in the cache '{}', and FLASHJIT_NO_COMPILE forbids compiling "
        "it; unset that, or fill the cache with `flashjit warm`",
        name, key.hex(), store.directory());
  }
  const Stopwatch watch;
  SharedEntry entry = std::make_shared<const CacheEntry>(compile());
  log(LogLevel::info, "compiled '{}' ({}) with {} in {:.2f} s", name, key.hex(), entry->compiler,
      watch.seconds());
  if (!entry->log.empty()) log(LogLevel::debug, "the compiler's log:\n{}", entry->log);
  return entry;
}

}  // namespace

bool may_compile() { return !environment_flag("FLASHJIT_NO_COMPILE"); }

struct Cache::State {
  explicit State(const std::string& directory) : store(directory) {}

  SharedEntry recall(const CacheKey& key) {
    const std::lock_guard lock(mutex);
    const auto place = entries.find(key);
    return place != entries.end() ? place->second : nullptr;
  }

  Found keep(const CacheKey& key, const SharedEntry& entry, Origin origin) {
    const std::lock_guard lock(mutex);
    entries[key] = entry;
    switch (origin) {
      case Origin::memory: ++statistics.from_memory; break;
      case Origin::disk: ++statistics.from_disk; break;
      case Origin::compiler: ++statistics.compiled; break;
    }
    return {entry, origin};
  }

  const Store store;
  const std::int64_t max_bytes = cache_limit();
  Mutex mutex;
  std::map<CacheKey, SharedEntry> entries;
  CacheStatistics statistics;
};

Cache::Cache(const std::string& directory) : state_(std::make_unique<State>(directory)) {}
Cache::~Cache() = default;

Cache::Found Cache::get(const CacheKey& key, std::string_view name,
                        const std::function<CacheEntry()>& compile, const Test& usable,
                        const Test& improvable) {
  const Store& store = state_->store;
  Turn& turn = Process::instance().turn(store.path_of(key));
  const std::lock_guard lock(turn.mutex);
  if (const SharedEntry entry = state_->recall(key)) {
    return state_->keep(key, entry, Origin::memory);
  }
  if (turn.unsaved) return state_->keep(key, turn.unsaved, Origin::memory);
  const auto rebuild = [&] {
    const SharedEntry entry = compile_entry(store, key, name, compile);
    if (!save(store, key, *entry, state_->max_bytes)) turn.unsaved = entry;
    return state_->keep(key, entry, Origin::compiler);
  };
  std::optional<CacheEntry> stored = store.read(key);
  if (!stored || (usable && !usable(*stored))) return rebuild();
  try {
    if (improvable && may_compile() && improvable(*stored)) return rebuild();
  } catch (const Error& error) {
    log(LogLevel::info, "kept '{}' from {}: {}", name, stored->compiler, error.what());
  }
  store.mark_used(key);
  log(LogLevel::info, "read '{}' from {}", name, store.path_of(key));
  return state_->keep(key, std::make_shared<const CacheEntry>(std::move(*stored)), Origin::disk);
}

CacheStatistics Cache::statistics() const {
  const std::lock_guard lock(state_->mutex);
  return state_->statistics;
}

const std::string& Cache::directory() const { return state_->store.directory(); }
std::string Cache::path_of(const CacheKey& key) const { return state_->store.path_of(key); }

}  // namespace flashjit::detail
