#pragma once

#include <unistd.h>

#include <algorithm>
#include <cstdio>
#include <string>

#include <fmt/core.h>

namespace flashjit::cli {

/// A bar on the standard error, which goes when the work ends. Where that is no terminal, as in a
/// build log, it prints a line for each fifth of the work.
class Progress {
 public:
  Progress() = default;
  Progress(const Progress&) = delete;
  Progress& operator=(const Progress&) = delete;
  ~Progress() {
    if (terminal_) std::fputs("\r\033[K", stderr);
  }

  void show(double share, const std::string& text) {
    constexpr int kWidth = 20;
    const int filled = static_cast<int>(std::clamp(share, 0.0, 1.0) * kWidth);
    const std::string line = fmt::format("[{:<{}}] {}", std::string(filled, '#'), kWidth, text);
    if (terminal_) {
      fmt::print(stderr, "\r\033[K{}", line);
    } else if (const int fifth = filled * 5 / kWidth; fifth > last_fifth_) {
      last_fifth_ = fifth;
      fmt::print(stderr, "{}\n", line);
    }
  }

 private:
  bool terminal_ = isatty(STDERR_FILENO) != 0;
  int last_fifth_ = 0;
};

}  // namespace flashjit::cli
