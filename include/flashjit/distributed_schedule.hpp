#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "flashjit/plan.hpp"

namespace flashjit::distributed::detail {
struct SimulationState;
}

/// How one sequence is distributed over several ranks. Nothing here needs a device.
namespace flashjit::distributed {

enum class Schedule : std::uint8_t {
  automatic,  ///< the one that the cost model finds fastest
  lightseq,   ///< early ranks compute for late ones; tokens keep their order
  ring,       ///< each rank fetches the others' keys in turn; tokens keep their order
  zigzag,     ///< the ring, with rank r of P holding chunks r and 2P - 1 - r
  ulysses,    ///< each rank takes some heads of all tokens; tokens keep their order
  balanced,   ///< the tokens are dealt out by the mask's cost, and only the keys that are seen
              ///< travel
};

enum class Pass : std::uint8_t { forward, backward };

FLASHJIT_API std::string_view name_of(Schedule schedule);
/// Ignores case; `automatic` is spelled "auto". Throws InvalidArgument.
FLASHJIT_API Schedule parse_schedule(std::string_view name);

/// Tokens [begin, end) of the whole sequence.
struct TokenRange {
  std::int64_t begin = 0;
  std::int64_t end = 0;

  bool operator==(const TokenRange&) const = default;
};

/// Which rank holds which tokens of a sequence. Each token is on one rank.
struct Sharding {
  /// By rank: rising ranges, which are the rows of its tensors.
  std::vector<std::vector<TokenRange>> tokens{};
  Schedule schedule = Schedule::balanced;  ///< the only one that takes any ranges

  bool operator==(const Sharding&) const = default;
};

/// The tokens that `rank` holds, in the order of its tensors' rows. `automatic` gives the split
/// that all order-keeping schedules share: the first `length % ranks` ranks hold one token more.
/// `balanced` is refused, since it needs `choose_sharding`.
FLASHJIT_API std::vector<TokenRange> tokens_of(Schedule schedule, std::int64_t length, int ranks,
                                               int rank);

/// What the cost model assumes. The defaults are round figures for nodes of eight H100s.
struct Machine {
  double tflops = 600;            ///< what the attention kernels sustain
  double memory_gb_per_s = 2500;  ///< for merging and packing
  double link_gb_per_s = 150;     ///< to and from each rank, within a node
  double network_gb_per_s = 40;   ///< to and from each rank, between nodes
  int ranks_per_node = 8;
  double latency_seconds = 20e-6;  ///< of one step's messages
  /// That attention runs on. 0: what the plan's GPU has free, or without one 124, as on an H100.
  int multiprocessors = 0;
};

struct Options {
  Schedule schedule = Schedule::automatic;
  /// Lets `automatic` choose a schedule that changes the order of the tokens.
  bool reorder_tokens = false;
  /// False: a step's kernels wait for its messages, which shows what overlapping them gains.
  bool overlap = true;
  PlanOptions plan{};
  /// The values that every call will give to the mask's scalars, where they are not the
  /// fallbacks. They decide which blocks are skipped.
  std::vector<ScalarBinding> scalars{};
  Machine machine{};
  /// Copies in host memory of what every call will give as cu_seqlens and as the mask's inputs.
  /// Keys that these hide do not travel, and a call with other contents is an error.
  Tensor cu_seqlens{};
  std::vector<InputBinding> inputs{};
  /// If given, it brings its schedule. Keys of another length than the queries stay in order.
  Sharding sharding{};
  /// So many neighbouring ranks, such as a node's, divide their tokens' heads among them as under
  /// `ulysses`, and act as one rank of the schedule.
  int ulysses_degree = 1;
  /// False saves host time in each call, and leaves Plan::steps empty.
  bool times_steps = true;
};

/// The sharding of the queries that a plan with these arguments has. It compiles nothing, and gives
/// the same on every rank.
FLASHJIT_API Sharding choose_sharding(const Variant& variant, const Shape& shape, int ranks,
                                      const Options& options = {.schedule = Schedule::balanced});

/// One rank's step: kernels and, beside them, one group of messages. Times count from the start
/// of the call.
struct StepRecord {
  std::int64_t bytes_sent = 0;
  std::int64_t bytes_received = 0;
  double compute_start = 0;
  double compute_seconds = 0;
  double transfer_start = 0;
  double transfer_seconds = 0;  ///< includes waiting for the peers
  double wait_seconds = 0;      ///< from the end of the previous step's kernels to these
};

/// One pass of a schedule on all ranks, with its predicted times. `shape` is the whole problem's.
class FLASHJIT_API Simulation {
 public:
  static constexpr int kMaxRanks = 1024;

  Simulation(const Variant& variant, const Shape& shape, int ranks, Pass pass,
             const Options& options = {});

  /// Never `automatic`.
  [[nodiscard]] Schedule schedule() const;
  /// Proves that each pair that the mask may show is computed exactly once and reaches its owner,
  /// and that no rank can wait for ever. Throws InternalError otherwise.
  void check() const;

  [[nodiscard]] std::vector<TokenRange> query_tokens(int rank) const;
  [[nodiscard]] std::span<const StepRecord> steps(int rank) const;
  /// What the rank computes, sends and receives in a step, one action to an entry.
  [[nodiscard]] std::vector<std::string> describe(int rank, int step) const;
  /// Counts every pair inside the mask's band, less the tiles that the options' values hide.
  [[nodiscard]] double flops(int rank) const;
  /// The part of the workspace that holds messages and partial results.
  [[nodiscard]] std::size_t buffer_bytes(int rank) const;

  [[nodiscard]] double seconds() const;
  /// The share of all ranks' time in which no kernel runs.
  [[nodiscard]] double idle_share() const;
  [[nodiscard]] std::int64_t bytes_sent() const;

 private:
  std::shared_ptr<const detail::SimulationState> state_;
};

}  // namespace flashjit::distributed
