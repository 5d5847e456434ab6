#pragma once

#include <array>

#include "runtime/backend/device.hpp"
#include "runtime/distributed/schedule/program.hpp"
#include "templates/common/parameters.cuh"

namespace flashjit::distributed::detail {

/// Gives moves that touch different memory one launch, since each launch costs the host time.
class MoveBatch {
 public:
  MoveBatch(const RowOperations& rows, Stream stream) : rows_(rows), stream_(stream) {}

  /// `tensor` is one of those of `move`, which must outlive the batch.
  void add(const Move& move, const fj::Move& tensor);
  /// Before any other kernel.
  void launch();

 private:
  const RowOperations& rows_;
  Stream stream_;
  fj::MoveCalls calls_{};
  std::array<const Move*, fj::kMaxMoves> moves_{};
};

}  // namespace flashjit::distributed::detail
