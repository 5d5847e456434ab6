#pragma once

#include <optional>

#include "runtime/cuda/attention/forward.hpp"
#include "runtime/cuda/attention/input_gradients.hpp"
#include "runtime/cuda/attention/inverter.hpp"
#include "runtime/cuda/attention/persistent_kernel.hpp"
#include "runtime/cuda/attention/rows.hpp"

namespace flashjit::detail {

/// The launches of one backward call, and the workspace between them.
class BackwardPass {
 public:
  BackwardPass(std::shared_ptr<Gpu> gpu, PersistentKernel keys, std::optional<PersistentKernel> dq,
               std::optional<PersistentKernel> from_ds, MaskKernels mask, ListInverter inverter,
               RowKernels rows, std::optional<ForwardPass> forward, const Analysis& analysis,
               const Shape& shape);

  [[nodiscard]] std::size_t workspace_bytes(const BackwardCall& call) const;
  [[nodiscard]] bool sums_raw_dq() const { return keys_.config().launcher->dq_sums({}, 1).raw; }
  void run(const BackwardCall& call, void* workspace, Stream stream) const;

 private:
  /// Offsets into the workspace, which starts with the tile counter. Zero: not needed.
  struct Regions {
    std::size_t mask = 0, inverse = 0;
    std::size_t residuals = 0, large_row = 0, discarded = 0;
    std::size_t delta = 0, handoffs = 0, ds = 0;
    std::size_t dk = 0, dv = 0;  ///< before `cleared`, or after it if they are added to
    std::size_t cleared = 0;     ///< all from here on starts as zeros
    std::size_t semaphores = 0, input_sums = 0;
    std::size_t own = 0, dq = 0;  ///< the family's part, and the sums
    std::size_t end = 0;
  };

  [[nodiscard]] Regions regions(const BackwardCall& call) const;
  [[nodiscard]] bool finds_residuals(const BackwardCall& call) const;
  [[nodiscard]] MaskReaders mask_readers(const BackwardCall& call) const;
  /// Several items add to the same dK and dV, or dV is added to dK.
  [[nodiscard]] bool adds_key_gradients() const;
  [[nodiscard]] bool sums_keys_exactly() const;
  /// Of the workspace for dK or dV.
  [[nodiscard]] std::size_t key_sums_bytes(const fj::Problem& problem, int width) const;
  [[nodiscard]] int heads_per_item(const fj::Problem& problem) const;
  /// Of the kernels that give dQ, dK and dV. `p.walk` is for all of the first one's items.
  void launch(fj::BackwardParameters& p, const Bindings& bindings, const Regions& r, char* base,
              Stream stream) const;
  /// Runs `job`, and gives `p.lse` the residuals that it lacks if a forward pass can find them.
  void prepare(fj::PrepareCall job, const BackwardCall& call, const Regions& r, char* base,
               fj::BackwardParameters& p, Stream stream) const;

  std::shared_ptr<Gpu> gpu_;
  PersistentKernel keys_;
  std::optional<PersistentKernel> dq_;
  std::optional<PersistentKernel> from_ds_;
  MaskKernels mask_;
  ListInverter inverter_;
  RowKernels rows_;
  std::optional<ForwardPass> forward_;  ///< finds the residuals that a call is not given
  InputGradients dinputs_;
  /// Too few tiles of keys to fill the GPU: a KV head's query heads go to several blocks.
  bool splits_heads_ = false;
};

}  // namespace flashjit::detail
