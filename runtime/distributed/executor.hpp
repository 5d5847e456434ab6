#pragma once

#include <vector>

#include "runtime/distributed/kernels.hpp"
#include "runtime/distributed/transport/audit.hpp"

namespace flashjit::distributed::detail {

/// Runs any rank's steps over any transport, and keeps the times of its latest run.
class Executor {
 public:
  /// Keeps both references.
  Executor(Transport& transport, const RankProgram& program, const Options& options);

  /// Opens the connections to this rank's peers. Collective.
  void connect();
  /// Later work on `stream` waits for all of it.
  void run(const StepKernels& kernels, const Audit& audit, Stream stream);
  [[nodiscard]] std::vector<StepRecord> records();

 private:
  struct Markers {
    Markers(const Device& device, bool timed)
        : transfer_begin(device, timed),
          transfer_end(device, timed),
          kernels_begin(device, timed),
          kernels_end(device, timed) {}
    Marker transfer_begin, transfer_end, kernels_begin, kernels_end;
  };

  /// Records the marker if it is timed, or if the other stream waits for it.
  void mark(Marker& marker, Stream stream, bool is_awaited = false) const {
    if (timed_ || (overlap_ && is_awaited)) marker.record(stream);
  }
  /// Puts `work` on the messages' stream, behind `earlier`.
  template <class Work>
  void beside(Stream stream, const Marker& earlier, const Work& work);
  void start_transfers(int index, const Binding& binding, Stream stream);
  void hold_for_transfers(int index, Stream stream) const;
  [[nodiscard]] const Marker& end_of_kernels_before(int index) const {
    return index > 0 ? markers_[index - 1].kernels_end : prepared_;
  }

  Transport& transport_;
  const RankProgram& program_;
  bool overlap_;
  bool timed_;
  Marker start_;
  Marker prepared_;
  Marker end_;
  std::vector<Markers> markers_;
  bool has_times_ = false;
};

}  // namespace flashjit::distributed::detail
