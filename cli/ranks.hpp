#pragma once

#include <cstdint>
#include <optional>
#include <string>

#include "flags.hpp"
#include "flashjit/distributed.hpp"
#include "report.hpp"

namespace flashjit::cli {

/// The flags that distribute a problem over ranks.
struct RankFlags {
  void declare(Flags& flags, const char* ranks_help);
  /// Refuses the other flags without --ranks.
  [[nodiscard]] std::optional<int> count() const;
  /// They point into the problem's tensors.
  [[nodiscard]] distributed::Options options(const Problem& problem) const;

  std::optional<std::int64_t> ranks;
  std::optional<std::string> schedule;
  std::optional<std::int64_t> ulysses_degree;
  bool sync = false;
};

/// What all ranks together did in each pass.
struct Played {
  struct Pass {
    double kernel_seconds = 0;
    std::int64_t bytes_sent = 0;
  };
  int ranks;
  distributed::Schedule schedule;
  Pass forward{}, backward{};
};

/// Runs the runner's passes once, on the ranks that `flags` asks for.
Played play(const Engine& engine, const Problem& problem, const Runner& runner,
            const RankFlags& flags);

std::string text_of(const Played& played);
Json json_of(const Played& played);

}  // namespace flashjit::cli
