#pragma once

#include <array>
#include <memory>
#include <optional>

#include "runtime/api/plan_state.hpp"
#include "runtime/distributed/executor.hpp"
#include "runtime/distributed/transport/agreement.hpp"

namespace flashjit::distributed::detail {

/// One pass, ready to run.
struct PlannedPass {
  PlannedPass(Transport& transport, RankProgram own, const Options& options)
      : program(std::move(own)), executor(transport, program, options) {}

  RankProgram program;
  Executor executor;
  std::size_t kernel_bytes = 0;  ///< the workspace has these after the program's buffers
};

/// All that a distributed Plan holds. The transport's lock guards the executors.
struct RankPlan {
  std::shared_ptr<Transport> transport;
  Shape shape;
  Problem problem;
  Intent intent;
  std::uint64_t digest = 0;               ///< of the intent
  std::vector<Buffer> contents{};         ///< the survey's, on the device
  std::optional<flashjit::Plan> local{};  ///< for the rank's typical block
  std::shared_ptr<const RowOperations> rows{};
  std::array<std::unique_ptr<PlannedPass>, 2> passes{};  ///< by Pass
};

std::string scalar_text(ValueType type, fj::ScalarValue value);

/// With the machine's multiprocessors filled in from the engine's GPU, less those for messages.
Options for_engine(Options options, const Engine& engine, int reserved);

/// Collective.
std::shared_ptr<RankPlan> plan_rank(const std::shared_ptr<Transport>& transport,
                                    const Variant& variant, const Shape& shape,
                                    const Options& options);

}  // namespace flashjit::distributed::detail
