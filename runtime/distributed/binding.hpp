#pragma once

#include <array>
#include <cstddef>
#include <vector>

#include "flashjit/distributed.hpp"
#include "runtime/backend/call.hpp"
#include "runtime/distributed/schedule/buffers.hpp"

namespace flashjit::distributed::detail {

/// One rank's steps of one pass.
struct RankProgram {
  int rank;
  Format format;
  std::vector<Step> steps;
  BufferLayout buffers;
  bool raw_dq = false;  ///< every rank's partial dq holds raw sums; see fj::Move
};

/// Turns a program's places into the memory of one call.
class Binding {
 public:
  using Tensors = std::array<fj::Rows, kNumTensorNames>;  ///< the caller's, by TensorName

  Binding(const Problem& problem, const RankProgram& program, bool packed, const Tensors& tensors,
          void* workspace);

  /// Absent if it is the caller's and the caller has not given it.
  [[nodiscard]] fj::Rows rows(Payload payload, TensorName name, const Region& region,
                              Place place) const;
  /// Whether the caller's tensor already lies as it would in staging, and is sent from there.
  [[nodiscard]] bool needs_no_staging(const Field& field, const Region& region) const;
  [[nodiscard]] std::vector<Message> messages(const std::vector<Transfer>& transfers) const;
  [[nodiscard]] const fj::Rows& callers(TensorName name) const {
    return tensors_[static_cast<int>(name)];
  }

 private:
  [[nodiscard]] fj::Rows packed_rows(const Field& field, Store store, std::int64_t cell,
                                     int heads) const;

  const Problem& problem_;
  const RankProgram& program_;
  bool packed_;
  Tensors tensors_;
  std::byte* workspace_;
  fj::FloatType input_type_;
};

}  // namespace flashjit::distributed::detail
