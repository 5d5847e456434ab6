#include "runtime/distributed/executor.hpp"

#include <set>

#include <fmt/core.h>

namespace flashjit::distributed::detail {
namespace {

/// How many steps the host may run ahead of the messages. Without a limit, a dead peer would fill
/// the launch queue, and the host would block in the driver, where no timeout reaches it.
constexpr int kStepsAhead = 3;

std::string peers_of(const Step& step) {
  std::set<int> peers;
  for (const Transfer& send : step.sends) peers.insert(send.peer);
  for (const Transfer& receive : step.receives) peers.insert(receive.peer);
  std::string text = peers.size() > 1 ? "ranks" : "rank";
  for (const int peer : peers) text += fmt::format(" {}", peer);
  return text;
}

}  // namespace

Executor::Executor(Transport& transport, const RankProgram& program, bool overlap)
    : transport_(transport),
      program_(program),
      overlap_(overlap),
      start_(transport.device()),
      prepared_(transport.device()) {
  markers_.reserve(program.steps.size());
  while (markers_.size() < program.steps.size()) markers_.emplace_back(transport.device());
}

void Executor::connect() {
  std::set<int> targets;
  std::set<int> sources;
  for (const Step& step : program_.steps) {
    for (const Transfer& send : step.sends) targets.insert(send.peer);
    for (const Transfer& receive : step.receives) sources.insert(receive.peer);
  }
  transport_.connect(std::vector(targets.begin(), targets.end()),
                     std::vector(sources.begin(), sources.end()));
}

void Executor::run(const StepKernels& kernels, Stream stream) {
  has_run_ = false;
  {
    const auto turn = transport_.take_turn();
    start_.record(stream);
    kernels.prepare();
    prepared_.record(stream);
  }
  const int num_steps = static_cast<int>(program_.steps.size());
  for (int index = 0; index < num_steps; ++index) {
    await_transfers(index - kStepsAhead);
    // Messages go first, so that their kernel finds its multiprocessors free.
    start_transfers(index, kernels.binding(), stream);
    const auto turn = transport_.take_turn();
    hold_for_transfers(index - 1, stream);
    markers_[index].kernels_begin.record(stream);
    kernels.launch(program_.steps[index]);
    markers_[index].kernels_end.record(stream);
  }
  hold_for_transfers(num_steps - 1, stream);
  for (int index = num_steps - kStepsAhead; index < num_steps; ++index) await_transfers(index);
  has_run_ = true;
}

void Executor::start_transfers(int index, const Binding& binding, Stream stream) {
  const Step& step = program_.steps[index];
  if (!step.has_transfers()) return;
  Stream lane = overlap_ ? transport_.stream() : stream;
  if (overlap_) end_of_kernels_before(index).hold(lane);
  markers_[index].transfer_begin.record(lane);
  transport_.exchange(binding.messages(step.sends), binding.messages(step.receives), lane);
  markers_[index].transfer_end.record(lane);
}

void Executor::hold_for_transfers(int index, Stream stream) const {
  if (overlap_ && index >= 0 && program_.steps[index].has_transfers()) {
    markers_[index].transfer_end.hold(stream);
  }
}

void Executor::await_transfers(int index) {
  if (index < 0 || !program_.steps[index].has_transfers()) return;
  const Markers& markers = markers_[index];
  transport_.await([&] { return markers.transfer_begin.reached(); },
                   "earlier work on its own stream");
  transport_.await(
      [&] { return markers.transfer_end.reached(); },
      fmt::format("the messages of step {} with {}", index, peers_of(program_.steps[index])));
}

std::vector<StepRecord> Executor::records() {
  std::vector<StepRecord> records;
  if (!has_run_) return records;
  const int num_steps = static_cast<int>(program_.steps.size());
  transport_.await([&] { return end_of_kernels_before(num_steps).reached(); }, "its own kernels");
  for (int index = 0; index < num_steps; ++index) {
    const Step& step = program_.steps[index];
    const Markers& markers = markers_[index];
    StepRecord& record = records.emplace_back();
    record.bytes_sent = bytes_of(program_.format, step.sends);
    record.bytes_received = bytes_of(program_.format, step.receives);
    record.compute_start = markers.kernels_begin.seconds_since(start_);
    record.compute_seconds = markers.kernels_end.seconds_since(markers.kernels_begin);
    record.wait_seconds = markers.kernels_begin.seconds_since(end_of_kernels_before(index));
    if (index == 0) record.compute_seconds += prepared_.seconds_since(start_);
    if (!step.has_transfers()) continue;
    record.transfer_start = markers.transfer_begin.seconds_since(start_);
    record.transfer_seconds = markers.transfer_end.seconds_since(markers.transfer_begin);
  }
  return records;
}

}  // namespace flashjit::distributed::detail
