#include <algorithm>

#include "runtime/distributed/schedule/buffers.hpp"
#include "runtime/distributed/schedule/checker.hpp"
#include "runtime/distributed/schedule/cost.hpp"
#include "support/fail.hpp"

namespace flashjit::distributed::detail {

struct SimulationState {
  Problem problem;
  Program program;
  Prediction prediction;
};

namespace {

std::shared_ptr<const SimulationState> simulate(Problem problem, Pass pass,
                                                const Options& options) {
  Program program = build_program(problem, pass);
  Prediction prediction = predict(problem, program, options.machine, options.overlap);
  return std::make_shared<SimulationState>(
      SimulationState{std::move(problem), std::move(program), std::move(prediction)});
}

}  // namespace
}  // namespace flashjit::distributed::detail

namespace flashjit::distributed {

using detail::check_rank;
using detail::fail;

std::vector<TokenRange> tokens_of(Schedule schedule, std::int64_t length, int ranks, int rank) {
  check_rank(rank, ranks);
  if (length < 0 || length > fj::kMaxLength) {
    fail("the length is {}; it must be from 0 to {}", length, fj::kMaxLength);
  }
  return detail::TokenMap(schedule, static_cast<int>(length), ranks).tokens()[rank];
}

Sharding choose_sharding(const Variant& variant, const Shape& shape, int ranks,
                         const Options& options) {
  return detail::distribute(variant, shape, ranks, options).sharding();
}

Simulation::Simulation(const Variant& variant, const Shape& shape, int ranks, Pass pass,
                       const Options& options)
    : state_(detail::simulate(detail::distribute(variant, shape, ranks, options), pass, options)) {}

Schedule Simulation::schedule() const { return state_->problem.schedule; }

void Simulation::check() const { detail::check_program(state_->problem, state_->program); }

std::vector<TokenRange> Simulation::query_tokens(int rank) const {
  check_rank(rank, state_->problem.ranks);
  return state_->problem.queries.tokens()[rank];
}

std::span<const StepRecord> Simulation::steps(int rank) const {
  check_rank(rank, state_->problem.ranks);
  return state_->prediction.steps[rank];
}

std::vector<std::string> Simulation::describe(int rank, int step) const {
  if (step < 0 || step >= std::ssize(steps(rank))) {
    fail("there is no step {}; the schedule has {} steps", step, steps(rank).size());
  }
  return detail::describe(state_->program.format, state_->program.steps[rank][step]);
}

double Simulation::flops(int rank) const {
  check_rank(rank, state_->problem.ranks);
  return state_->prediction.flops[rank];
}

std::size_t Simulation::buffer_bytes(int rank) const {
  check_rank(rank, state_->problem.ranks);
  return detail::BufferLayout(state_->problem, state_->program.format, rank,
                              state_->program.steps[rank])
      .bytes();
}

double Simulation::seconds() const { return state_->prediction.seconds; }

double Simulation::idle_share() const {
  double busy = 0;
  for (const auto& steps : state_->prediction.steps) {
    for (const StepRecord& step : steps) busy += step.compute_seconds;
  }
  return seconds() > 0 ? std::max(0.0, 1 - busy / (seconds() * state_->problem.ranks)) : 0;
}

std::int64_t Simulation::bytes_sent() const {
  std::int64_t bytes = 0;
  for (const auto& steps : state_->prediction.steps) {
    for (const StepRecord& step : steps) bytes += step.bytes_sent;
  }
  return bytes;
}

}  // namespace flashjit::distributed
