#pragma once

#include <ftw.h>
#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <csignal>
#include <cstdio>
#include <cstdlib>
#include <exception>
#include <functional>
#include <string>
#include <string_view>

#include <doctest/doctest.h>

namespace flashjit::test {

/// An empty folder that goes, with all in it, at the end of a test.
class Sandbox {
 public:
  Sandbox() { REQUIRE(mkdtemp(path_.data()) != nullptr); }
  ~Sandbox() {
    const auto erase = [](const char* file, const struct stat*, int, FTW*) { return remove(file); };
    nftw(path_.c_str(), erase, 8, FTW_DEPTH | FTW_PHYS);
  }
  Sandbox(const Sandbox&) = delete;
  Sandbox& operator=(const Sandbox&) = delete;

  [[nodiscard]] const std::string& path() const { return path_; }

 private:
  std::string path_ = "/tmp/flashjit-test-XXXXXX";
};

/// Runs a function in a process of its own, which is killed if the test ends first.
class Child {
 public:
  explicit Child(const std::function<bool()>& body) {
    std::array<int, 2> ends{};
    REQUIRE(pipe(ends.data()) == 0);
    id_ = fork();
    if (id_ == 0) {
      dup2(ends[1], STDERR_FILENO);
      try {
        _exit(body() ? 0 : 1);
      } catch (const std::exception& error) {
        std::fputs(error.what(), stderr);
        _exit(2);
      }
    }
    close(ends[1]);
    errors_ = ends[0];
    REQUIRE(id_ > 0);
  }
  ~Child() {
    if (id_ > 0 && kill(id_, SIGKILL) == 0) waitpid(id_, nullptr, 0);
    close(errors_);
  }
  Child(const Child&) = delete;
  Child& operator=(const Child&) = delete;

  /// Waits until it is paused or has ended, and gives its wait status.
  int wait() {
    int status = 0;
    waitpid(id_, &status, WUNTRACED);
    if (!WIFSTOPPED(status)) id_ = 0;
    return status;
  }
  void resume() const { kill(id_, SIGCONT); }

  /// Checks that the function returns true, and gives what went to the standard error.
  std::string finish() {
    std::string printed;
    for (char c = 0; read(errors_, &c, 1) == 1;) printed += c;
    CHECK_MESSAGE(wait() == 0, printed);
    return printed;
  }

 private:
  pid_t id_ = 0;
  int errors_ = -1;
};

/// From now on, a write past `bytes` fails as it would on a full disk.
inline void limit_file_size(rlim_t bytes) {
  std::signal(SIGXFSZ, SIG_IGN);
  const rlimit limit{bytes, bytes};
  setrlimit(RLIMIT_FSIZE, &limit);
}

/// Permissions do not bind root.
inline bool become_ordinary_user() {
  constexpr uid_t kNobody = 65534;
  return geteuid() != 0 || setuid(kNobody) == 0;
}

inline bool contains(std::string_view text, std::string_view part) {
  return text.find(part) != std::string_view::npos;
}

}  // namespace flashjit::test
