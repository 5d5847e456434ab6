#pragma once

#include <cstdint>
#include <optional>
#include <span>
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
  std::int64_t ulysses_degree = 1;
  std::int64_t seeds = 20;
  bool predicts = false;
  bool lists_steps = false;
  std::string id_file{};

  [[nodiscard]] bool has_documents() const { return variant.layout() == flashjit::Layout::thd; }
};

/// Of 64 + lognormal(8, 1.5) tokens each, with the last one cut to the length.
struct Documents {
  Documents(std::int64_t length, std::int64_t seed);
  [[nodiscard]] std::int64_t count() const { return std::ssize(boundaries) - 1; }
  [[nodiscard]] flashjit::Tensor tensor() const {
    return {boundaries.data(), flashjit::DType::int32, {count() + 1}};
  }

  std::vector<int> boundaries;
};

/// The tensors of both passes for a shape with its defaults filled in, with normal random inputs.
class Workload {
 public:
  Workload(const flashjit::Engine& engine, const flashjit::Variant& variant,
           const flashjit::Shape& shape);

  /// For the layout `thd`.
  void pack(const flashjit::Engine& engine, const Documents& documents);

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
  flashjit::Buffer boundaries_;
};

/// One rank's steps, added up.
struct Totals {
  explicit Totals(std::span<const fd::StepRecord> steps);
  double kernel_seconds = 0;
  double wait_seconds = 0;
  std::int64_t bytes_sent = 0;
};

const char* name_of(fd::Pass pass);
void print_heading(const flashjit::Engine& engine, const flashjit::Shape& shape);

double sum(const std::vector<double>& values);
double busiest_over_mean(const std::vector<double>& seconds);
/// Seconds, by Pass.
std::array<double, 2> time_undivided(const flashjit::Engine& engine, const Settings& settings,
                                     const Workload& workload, const flashjit::Shape& shape);
/// The seconds of each rank's kernels, in that rank's fastest run.
std::vector<double> time_ranks(const Settings& settings, const Workload& workload,
                               const fd::Rehearsal& rehearsal, int ranks, fd::Pass pass);

/// The medians over many batches of documents, played on one device or predicted.
void run_documents(const Settings& settings);
/// All ranks on one device, against one undivided call.
void play(const flashjit::Engine& engine, const Settings& settings);
/// One process for each rank.
void run_rank(const flashjit::Engine& engine, const fd::Communicator& communicator,
              const Settings& settings);

}  // namespace bench
