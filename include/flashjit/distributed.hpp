#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "flashjit/distributed_schedule.hpp"
#include "flashjit/engine.hpp"

namespace flashjit::distributed::detail {
class Transport;
struct RankPlan;
struct RehearsalState;
}  // namespace flashjit::distributed::detail

/// Attention over one sequence that is distributed over several ranks. See docs/distributed.md.
namespace flashjit::distributed {

/// An `ncclUniqueId`. One rank makes it and hands it to the others.
using UniqueId = std::array<std::byte, 128>;
FLASHJIT_API UniqueId make_unique_id();

struct CommunicatorOptions {
  /// The longest that one call, or one wait for the other ranks, may last.
  double timeout_seconds = 300;
  /// The multiprocessors that NCCL may use and that attention leaves free: a power of two.
  int multiprocessors = 8;
};

struct Message {
  int peer;
  void* data;
  std::size_t bytes;
};

/// Posts all messages, and returns when all are done or throws after `timeout_seconds`. Messages
/// between two ranks match in order.
using Exchange = std::function<void(std::span<const Message> sends,
                                    std::span<const Message> receives, double timeout_seconds)>;

/// One rank's end of a group of ranks. Copies share it. Every rank must make the same calls on it
/// and on its plans, in the same order. Once it has failed it refuses further work.
class FLASHJIT_API Communicator {
 public:
  /// Makes a NCCL communicator of the ranks that pass the same `id`.
  [[nodiscard]] static Communicator nccl(const Engine& engine, const UniqueId& id, int rank,
                                         int ranks, const CommunicatorOptions& options = {});
  /// The same for the ranks of an `ncclComm_t`, which only carries the id and stays the caller's.
  [[nodiscard]] static Communicator nccl(const Engine& engine, void* communicator,
                                         const CommunicatorOptions& options = {});
  /// All ranks on one device, each to be driven by a thread of its own.
  [[nodiscard]] static std::vector<Communicator> in_process(
      const Engine& engine, int ranks, const CommunicatorOptions& options = {});
  /// For the CPU, over the caller's own means of passing messages.
  [[nodiscard]] static Communicator over(const Engine& engine, Exchange exchange, int rank,
                                         int ranks, const CommunicatorOptions& options = {});

  [[nodiscard]] int rank() const;
  [[nodiscard]] int ranks() const;
  /// For this rank's later waits.
  void set_timeout(double seconds) const;
  /// Every rank's `values`, one rank after another. They lie in host memory.
  [[nodiscard]] std::vector<std::int64_t> all_gather(std::span<const std::int64_t> values) const;
  /// Takes the place of a plan's call that this rank cannot make, so that the others' fail too.
  void refuse(const std::string& reason, Stream stream = {}) const;

 private:
  friend struct flashjit::detail::Internals;
  explicit Communicator(std::shared_ptr<detail::Transport> transport);

  std::shared_ptr<detail::Transport> transport_;
};

/// One rank's part of a problem of exactly one shape. Planning and calls are collective. If the
/// ranks disagree or one of them is given a bad argument, every rank gets InvalidArgument: over
/// NCCL from a later call or Engine::check_faults, and otherwise at once.
class FLASHJIT_API Plan {
 public:
  /// `shape` is the whole problem's.
  Plan(const Communicator& communicator, const Variant& variant, const Shape& shape,
       const Options& options = {});

  /// q, k, v, out, lse and their gradients hold this rank's tokens; everything else is whole and
  /// the same on every rank. Over NCCL a call only enqueues, and a CUDA graph that the plan
  /// outlives can capture it. A call that fails after it has returned gives NaN.
  void forward(const ForwardArguments& arguments, Workspace workspace, Stream stream = {}) const;
  /// `dsinks` and `dinputs` get this rank's share: their sum over the ranks is the gradient.
  void backward(const BackwardArguments& arguments, Workspace workspace, Stream stream = {}) const;

  /// Never `automatic`.
  [[nodiscard]] Schedule schedule() const;
  [[nodiscard]] std::vector<TokenRange> query_tokens() const;
  [[nodiscard]] std::vector<TokenRange> key_tokens() const;
  /// Every rank's `query_tokens`.
  [[nodiscard]] Sharding sharding() const;
  /// Enough for either pass, or for the one named.
  [[nodiscard]] std::size_t workspace_bytes() const;
  [[nodiscard]] std::size_t workspace_bytes(Pass pass) const;
  /// What the latest call of `pass` measured; empty before the first. Waits for its kernels.
  /// That call must not have been captured.
  [[nodiscard]] std::vector<StepRecord> steps(Pass pass) const;

 private:
  friend struct flashjit::detail::Internals;
  std::shared_ptr<detail::RankPlan> state_;
};

/// Copy `tokens`, which lie along `axis`, from a whole tensor to a rank's and back. Both tensors
/// are on the engine's device, and hold fp16, bf16 or fp32 in the shape of q, k, v or lse.
FLASHJIT_API void shard(const Engine& engine, std::span<const TokenRange> tokens, int axis,
                        const Tensor& whole, const Tensor& local, Stream stream = {});
FLASHJIT_API void unshard(const Engine& engine, std::span<const TokenRange> tokens, int axis,
                          const Tensor& local, const Tensor& whole, Stream stream = {});

/// Plays all ranks on one device, to try or to time a schedule without a cluster. Its calls take
/// whole tensors, as flashjit::Plan's do, and shard them into memory of their own.
class FLASHJIT_API Rehearsal {
 public:
  Rehearsal(const Engine& engine, const Variant& variant, const Shape& shape, int ranks,
            const Options& options = {});

  void forward(const ForwardArguments& arguments, Stream stream = {}) const;
  void backward(const BackwardArguments& arguments, Stream stream = {}) const;

  /// Without overlap, one kernel or copy runs at a time, so a rank's `compute_seconds` are what
  /// it would take on a device of its own.
  [[nodiscard]] const Plan& plan(int rank) const;

 private:
  std::shared_ptr<detail::RehearsalState> state_;
};

}  // namespace flashjit::distributed
