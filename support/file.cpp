#include "support/file.hpp"

#include <fcntl.h>
#include <glob.h>
#include <sys/file.h>
#include <sys/random.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <climits>
#include <cstdint>
#include <cstdio>
#include <ctime>
#include <system_error>
#include <utility>

#include "support/fail.hpp"
#include "support/stopwatch.hpp"

namespace flashjit::detail {
namespace {

// Far more than any kernel or list that the library keeps, and little enough to hold in memory.
constexpr off_t kMaxFileBytes = off_t{256} << 20;

class Descriptor {
 public:
  explicit Descriptor(int number) : number_(number) {}
  ~Descriptor() {
    if (number_ >= 0) ::close(number_);
  }
  Descriptor(const Descriptor&) = delete;
  Descriptor& operator=(const Descriptor&) = delete;

  [[nodiscard]] int number() const { return number_; }
  /// A network file system may report a full disk only here.
  [[nodiscard]] bool close() { return ::close(std::exchange(number_, -1)) == 0; }

 private:
  int number_;
};

[[noreturn]] void fail_on(std::string_view action, const std::string& path, int error) {
  fail<PlatformError>("cannot {} '{}': {}", action, path, std::generic_category().message(error));
}

bool write_all(const Descriptor& file, std::span<const std::string_view> pieces) {
  for (std::string_view piece : pieces) {
    while (!piece.empty()) {
      const ssize_t written = ::write(file.number(), piece.data(), piece.size());
      if (written < 0 && errno != EINTR) return false;
      if (written > 0) piece.remove_prefix(written);
    }
  }
  return true;
}

// Process ids repeat across hosts and containers that share a folder.
std::string temporary_beside(const std::string& path) {
  std::uint64_t bits = 0;
  if (getrandom(&bits, sizeof bits, GRND_NONBLOCK) != sizeof bits) {
    timespec now{};
    clock_gettime(CLOCK_REALTIME, &now);
    // glibc has gettid only from 2.30 on.
    bits = static_cast<std::uint64_t>(syscall(SYS_gettid)) << 32 | now.tv_nsec;
  }
  return fmt::format("{}/flashjit-{:016x}{}", parent_of(path), bits, kUnfinishedSuffix);
}

// Unlike realpath, this also follows a link to a file that does not exist yet.
std::string follow_links(const std::string& path) {
  constexpr int kMaxLinks = 40;
  std::string current = path;
  for (int link = 0; link < kMaxLinks; ++link) {
    std::array<char, PATH_MAX> buffer{};
    const ssize_t length = readlink(current.c_str(), buffer.data(), buffer.size());
    if (length <= 0) return current;
    const std::string target(buffer.data(), length);
    current = target[0] == '/' ? target : fmt::format("{}/{}", parent_of(current), target);
  }
  fail_on("write", path, ELOOP);
}

/// Locks a file that exists only meanwhile. The kernel frees the lock of a process that is killed.
class Lock {
 public:
  explicit Lock(std::string path) : path_(std::move(path)) {
    constexpr double kPatienceSeconds = 10;
    for (const Stopwatch watch; !acquire(); usleep(2000)) {
      if (watch.seconds() > kPatienceSeconds) {
        fail<PlatformError>("another process has held '{}' for {} s; resume or end it", path_,
                            kPatienceSeconds);
      }
    }
  }
  ~Lock() { unlink(path_.c_str()); }
  Lock(const Lock&) = delete;
  Lock& operator=(const Lock&) = delete;

 private:
  bool acquire() {
    const int file =
        file_.emplace(::open(path_.c_str(), O_RDWR | O_CREAT | O_CLOEXEC | O_NOFOLLOW, 0666))
            .number();
    if (file < 0) fail_on("write", path_, errno);
    if (flock(file, LOCK_EX | LOCK_NB) != 0) {
      if (errno != EWOULDBLOCK && errno != EINTR) fail_on("lock", path_, errno);
      return false;
    }
    // The last holder may have removed the file since it was opened.
    struct stat held{};
    struct stat named{};
    return fstat(file, &held) == 0 && stat(path_.c_str(), &named) == 0 &&
           held.st_ino == named.st_ino;
  }

  std::string path_;
  std::optional<Descriptor> file_;
};

}  // namespace

std::optional<std::string> read_file(const std::string& path) {
  // Without O_NONBLOCK, opening a pipe would wait for a writer.
  const Descriptor file(::open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK));
  struct stat status{};
  if (file.number() < 0 || fstat(file.number(), &status) != 0 || !S_ISREG(status.st_mode)) {
    return std::nullopt;
  }
  if (status.st_size > kMaxFileBytes) {
    errno = EFBIG;
    return std::nullopt;
  }
  std::string bytes(status.st_size, '\0');
  for (std::size_t done = 0; done < bytes.size();) {
    const ssize_t count = ::read(file.number(), &bytes[done], bytes.size() - done);
    if (count == 0 || (count < 0 && errno != EINTR)) return std::nullopt;
    if (count > 0) done += count;
  }
  return bytes;
}

void replace_file(const std::string& path, std::span<const std::string_view> pieces) {
  const std::string temporary = temporary_beside(path);
  Descriptor file(::open(temporary.c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0666));
  if (file.number() < 0) fail_on("write", path, errno);
  struct stat old{};
  if (stat(path.c_str(), &old) == 0) fchmod(file.number(), old.st_mode & 0777);
  if (!write_all(file, pieces) || fsync(file.number()) != 0 || !file.close() ||
      std::rename(temporary.c_str(), path.c_str()) != 0) {
    const int error = errno;
    unlink(temporary.c_str());
    fail_on("write", path, error);
  }
}

void write_file(const std::string& path, std::span<const std::string_view> pieces) {
  if (path.empty()) fail("the name of the file to write is empty");
  struct stat status{};
  const bool exists = stat(path.c_str(), &status) == 0;
  if (exists && !S_ISREG(status.st_mode)) {
    Descriptor file(::open(path.c_str(), O_WRONLY | O_CLOEXEC));
    if (file.number() < 0 || !write_all(file, pieces) || !file.close()) {
      fail_on("write", path, errno);
    }
    return;
  }
  // A rename would replace a file that its owner has made read-only.
  if (exists && access(path.c_str(), W_OK) != 0) fail_on("write", path, errno);
  replace_file(follow_links(path), pieces);
}

std::optional<std::string> read_if_present(const std::string& path) {
  // In this order, since the file may appear between the two.
  if (access(path.c_str(), F_OK) != 0) return std::nullopt;
  errno = EINVAL;
  std::optional<std::string> bytes = read_file(path);
  if (!bytes && errno != ENOENT) fail_on("read", path, errno);
  return bytes;
}

void update_file(const std::string& path,
                 const std::function<std::string(const std::optional<std::string>&)>& change) {
  // A folder that needs no change may be read-only, and then cannot hold the lock.
  if (const auto current = read_if_present(path); current == change(current)) return;
  const Lock lock(follow_links(path) + ".lock");
  write_text(path, change(read_if_present(path)));
}

void make_directories(const std::string& path, unsigned mode) {
  struct stat status{};
  if (stat(path.c_str(), &status) == 0) {
    if (!S_ISDIR(status.st_mode)) fail_on("create", path, ENOTDIR);
    return;
  }
  if (const std::string parent = parent_of(path); parent != path) make_directories(parent, mode);
  if (mkdir(path.c_str(), mode) != 0 && errno != EEXIST) fail_on("create", path, errno);
}

std::vector<std::string> matching_paths(std::string_view folder, std::string_view pattern) {
  std::string escaped;
  for (const char c : folder) {
    if (c == '*' || c == '?' || c == '[' || c == '\\') escaped += '\\';
    escaped += c;
  }
  escaped += pattern;
  glob_t found{};
  std::vector<std::string> paths;
  if (glob(escaped.c_str(), 0, nullptr, &found) == 0) {
    paths.assign(found.gl_pathv, found.gl_pathv + found.gl_pathc);
  }
  globfree(&found);
  return paths;
}

std::string parent_of(const std::string& path) {
  const std::size_t slash = path.rfind('/');
  if (slash == std::string::npos) return ".";
  return slash == 0 ? "/" : path.substr(0, slash);
}

}  // namespace flashjit::detail
