#include "runtime/distributed/executor.hpp"

#include <set>

namespace flashjit::distributed::detail {

Executor::Executor(Transport& transport, const RankProgram& program, const Options& options)
    : transport_(transport),
      program_(program),
      overlap_(options.overlap),
      timed_(options.times_steps),
      start_(transport.device(), timed_),
      prepared_(transport.device(), timed_),
      end_(transport.device()) {
  markers_.reserve(program.steps.size());
  while (markers_.size() < program.steps.size()) markers_.emplace_back(transport.device(), timed_);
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

template <class Work>
void Executor::beside(Stream stream, const Marker& earlier, const Work& work) {
  if (overlap_) earlier.hold(transport_.stream());
  work(overlap_ ? transport_.stream() : stream);
}

void Executor::run(const StepKernels& kernels, const Audit& audit, Stream stream) {
  has_times_ = false;
  const int num_steps = static_cast<int>(program_.steps.size());
  const auto waits_for_kernels = [&](int index) {
    return index == num_steps || program_.steps[index].has_transfers();
  };
  const bool is_audited = audit.is_needed(transport_);
  {
    const auto turn = transport_.take_turn();
    mark(start_, stream, is_audited);
    if (is_audited) beside(stream, start_, [&](Stream lane) { audit.begin(transport_, lane); });
    kernels.prepare();
    mark(prepared_, stream, waits_for_kernels(0));
  }
  for (int index = 0; index < num_steps; ++index) {
    // Messages go first, so that their kernel finds its multiprocessors free.
    start_transfers(index, kernels.binding(), stream);
    const auto turn = transport_.take_turn();
    hold_for_transfers(index - 1, stream);
    mark(markers_[index].kernels_begin, stream);
    kernels.launch(program_.steps[index]);
    mark(markers_[index].kernels_end, stream, waits_for_kernels(index + 1));
  }
  const auto turn = transport_.take_turn();
  beside(stream, end_of_kernels_before(num_steps), [&](Stream lane) {
    if (is_audited) audit.end(transport_, lane);
    mark(end_, lane, true);
  });
  if (overlap_) end_.hold(stream);
  has_times_ = timed_;
}

void Executor::start_transfers(int index, const Binding& binding, Stream stream) {
  const Step& step = program_.steps[index];
  if (!step.has_transfers()) return;
  beside(stream, end_of_kernels_before(index), [&](Stream lane) {
    mark(markers_[index].transfer_begin, lane);
    transport_.exchange(binding.messages(step.sends), binding.messages(step.receives), lane);
    mark(markers_[index].transfer_end, lane, true);
  });
}

void Executor::hold_for_transfers(int index, Stream stream) const {
  if (overlap_ && index >= 0 && program_.steps[index].has_transfers()) {
    markers_[index].transfer_end.hold(stream);
  }
}

std::vector<StepRecord> Executor::records() {
  std::vector<StepRecord> records;
  if (!has_times_) return records;
  const int num_steps = static_cast<int>(program_.steps.size());
  transport_.await([&] { return end_.reached(); }, "its latest call");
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
