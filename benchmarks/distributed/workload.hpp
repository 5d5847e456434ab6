#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "flashjit/distributed.hpp"

namespace bench {

namespace fd = flashjit::distributed;

inline constexpr std::array kPasses{fd::Pass::forward, fd::Pass::backward};
inline constexpr double kMebibyte = 1 << 20;

struct Settings {
  flashjit::Variant variant;
  std::int64_t heads = 32;
  std::vector<std::int64_t> kv_heads{32, 8};
  std::vector<std::int64_t> lengths{131072};
  std::vector<std::int64_t> ranks{8};
  std::vector<std::int64_t> margins{0, 8};
  std::vector<fd::Schedule> schedules{fd::Schedule::zigzag, fd::Schedule::lightseq,
                                      fd::Schedule::ring, fd::Schedule::ulysses};
  std::int64_t repeats = 2;
  std::string id_file{};
};

/// The tensors of both passes for a shape with its defaults filled in, with normal random inputs.
class Workload {
 public:
  Workload(const flashjit::Engine& engine, const flashjit::Variant& variant,
           const flashjit::Shape& shape);

  /// Calls one pass of any kind of plan.
  template <class Plan, class... Rest>
  void run(const Plan& plan, fd::Pass pass, const Rest&... rest) const {
    if (pass == fd::Pass::forward) {
      plan.forward(forward, rest...);
    } else {
      plan.backward(backward, rest...);
    }
  }
  [[nodiscard]] std::size_t bytes() const;

  flashjit::ForwardArguments forward;
  flashjit::BackwardArguments backward;

 private:
  std::vector<flashjit::Buffer> buffers_;
};

/// One rank's steps, added up.
struct Totals {
  explicit Totals(const std::vector<fd::StepRecord>& steps);
  double kernel_seconds = 0;
  double wait_seconds = 0;
  std::int64_t bytes_sent = 0;
};

const char* name_of(fd::Pass pass);
void print_heading(const flashjit::Engine& engine, const flashjit::Shape& shape);

/// All ranks on one device, against one undivided call.
void play(const flashjit::Engine& engine, const Settings& settings);
/// One process for each rank.
void run_rank(const flashjit::Engine& engine, const fd::Communicator& communicator,
              const Settings& settings);

}  // namespace bench
