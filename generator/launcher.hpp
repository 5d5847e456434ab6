#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <functional>

#include "templates/common/parameters.cuh"

/// How a family adds its own launch parameters to those that the runtime fills in.
namespace flashjit::detail {

/// A tensor of 1-, 2- or 4-byte elements for TMA: five axes, innermost first, tiles in the 128-byte
/// swizzle, zeros read outside the extents.
struct TensorMapSpec {
  enum class Element : std::uint8_t { bits8, bits16, fp32 };
  Element element;
  void* base;
  std::array<std::uint64_t, 5> extents;
  std::array<std::uint64_t, 4> strides_bytes;
  std::array<std::uint32_t, 5> box;
};

/// The runtime's side of one launch, which has at least one work item.
struct Launch {
  int max_blocks;
  void* workspace;
  char* handoffs;  ///< `handoff_bytes` of it
  char* dq_part;   ///< `dq_bytes` of zeros, if dQ is summed there too
  std::function<void(void* map, const TensorMapSpec&)> encode;
  std::function<void(const void* parameters)> run;  ///< those that Algorithm::parameters names
};

/// What a fused backward kernel does with fp32 sums of dQ in the workspace.
struct DqSums {
  int cleared_batch_heads;  ///< so many must be zeros at the launch; it clears the others itself
  bool raw = false;         ///< see fj::Move
};

/// The family's side. As it stands, it is for kernels that take only the common parameters.
struct Launcher {
  virtual ~Launcher() = default;
  virtual std::size_t handoff_bytes(std::int64_t /*items*/, int /*blocks*/) const { return 0; }
  virtual std::size_t dq_bytes(std::size_t /*batch_heads*/) const { return 0; }
  virtual DqSums dq_sums(const fj::WorkOrder& o, int /*blocks*/) const {
    return {o.num_batch_heads};
  }
  virtual void start(const fj::ForwardParameters& p, const Launch& by) const { by.run(&p); }
  virtual void start(const fj::BackwardParameters& p, const Launch& by) const { by.run(&p); }
};

}  // namespace flashjit::detail
