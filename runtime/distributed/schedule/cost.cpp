#include "runtime/distributed/schedule/cost.hpp"

#include <algorithm>

namespace flashjit::distributed::detail {
namespace {

constexpr double kLaunchSeconds = 5e-6;
constexpr double kBackwardOverForward = 2.5;
constexpr double kGiga = 1e9;
constexpr double kTera = 1e12;

double flops_of(const Problem& problem, Pass pass, const Step& step) {
  const Dimensions& size = problem.dimensions;
  double pairs = 0;
  for (const Compute& compute : step.computes) {
    pairs +=
        static_cast<double>(problem.visibility.pairs(compute.block)) * compute.block.heads.size();
  }
  return pairs * size.batch * 2 * (size.head_dim + size.value_head_dim) *
         (pass == Pass::backward ? kBackwardOverForward : 1);
}

/// The bytes of device memory that packing, merging and continuing results read and write.
double memory_traffic(const Format& format, const Step& step) {
  std::int64_t bytes = 0;
  const auto write = [&](Payload payload, const Region& region, const Output& output) {
    bytes += format.bytes(payload, output.place.store, region.cells());
    if (output.continues) bytes += format.bytes(payload, Store::accumulator, region.cells());
  };
  for (const Move& move : step.moves) {
    if (move.from) bytes += format.bytes(move.payload, move.from->store, move.region.cells());
    write(move.payload, move.region, move.to);
  }
  for (const Compute& compute : step.computes) {
    for (const Side side : {Side::queries, Side::keys}) {
      write(results_on(side), format.dimensions.region_of(compute.block, side),
            compute.results[static_cast<int>(side)]);
    }
  }
  return static_cast<double>(bytes);
}

/// Messages in one direction share the rank's link within the node, and its link out of it.
double wire_seconds(const Format& format, const Machine& machine, int rank,
                    const std::vector<Transfer>& transfers) {
  double near = 0;
  double far = 0;
  for (const Transfer& transfer : transfers) {
    const bool same_node = transfer.peer / machine.ranks_per_node == rank / machine.ranks_per_node;
    (same_node ? near : far) += static_cast<double>(
        format.bytes(transfer.payload, transfer.place.store, transfer.region.cells()));
  }
  return std::max(near / machine.link_gb_per_s, far / machine.network_gb_per_s) / kGiga;
}

/// A group of messages starts when every peer in it has reached the step.
double transfer_end(const Format& format, const Machine& machine, int rank, const Step& step,
                    const std::vector<double>& ready) {
  double start = ready[rank];
  if (!step.has_transfers()) return start;
  for (const Transfer& send : step.sends) start = std::max(start, ready[send.peer]);
  for (const Transfer& receive : step.receives) start = std::max(start, ready[receive.peer]);
  return start + machine.latency_seconds +
         std::max(wire_seconds(format, machine, rank, step.sends),
                  wire_seconds(format, machine, rank, step.receives));
}

}  // namespace

Prediction predict(const Problem& problem, const Program& program, const Machine& machine,
                   bool overlap) {
  const Format& format = program.format;
  const std::size_t num_steps = program.steps.front().size();
  Prediction result{{program.steps.size(), std::vector<StepRecord>(num_steps)},
                    std::vector<double>(problem.ranks)};
  std::vector<double> ready(problem.ranks);
  std::vector<double> kernels_end(problem.ranks);
  for (std::size_t index = 0; index < num_steps; ++index) {
    std::vector<double> next(problem.ranks);
    for (int rank = 0; rank < problem.ranks; ++rank) {
      const Step& step = program.steps[rank][index];
      const double flops = flops_of(problem, format.pass, step);
      const double arrival = transfer_end(format, machine, rank, step, ready);
      StepRecord& record = result.steps[rank][index];
      record.bytes_sent = bytes_of(format, step.sends);
      record.bytes_received = bytes_of(format, step.receives);
      record.transfer_start = ready[rank];
      record.transfer_seconds = arrival - ready[rank];
      record.compute_start = overlap ? ready[rank] : arrival;
      record.compute_seconds =
          flops / (machine.tflops * kTera) +
          memory_traffic(format, step) / (machine.memory_gb_per_s * kGiga) +
          kLaunchSeconds * static_cast<double>(step.moves.size() + step.computes.size());
      record.wait_seconds = record.compute_start - kernels_end[rank];
      kernels_end[rank] = record.compute_start + record.compute_seconds;
      next[rank] = std::max(arrival, kernels_end[rank]);
      result.flops[rank] += flops;
    }
    ready = std::move(next);
  }
  result.seconds = std::ranges::max(ready);
  return result;
}

}  // namespace flashjit::distributed::detail
