#pragma once

#include <array>
#include <cstddef>
#include <vector>

#include "runtime/distributed/schedule/program.hpp"

namespace flashjit::distributed::detail {

/// Where one rank's buffers lie in its workspace. Each tensor of each store has an array of its
/// own.
class BufferLayout {
 public:
  BufferLayout(const Problem& problem, const Format& format, int rank,
               const std::vector<Step>& steps);

  /// Of the caller's store, only `delta` lies in the workspace.
  [[nodiscard]] std::size_t offset(TensorName name, Store store) const {
    return offsets_[static_cast<int>(name)][static_cast<int>(store)];
  }
  /// A multiple of 256.
  [[nodiscard]] std::size_t bytes() const { return bytes_; }

 private:
  void add(const Field& field, Store store, std::int64_t vectors);

  std::array<std::array<std::size_t, kNumStores>, kNumTensorNames> offsets_{};
  std::size_t bytes_ = 0;
};

}  // namespace flashjit::distributed::detail
