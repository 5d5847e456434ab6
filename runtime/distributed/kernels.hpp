#pragma once

#include "runtime/backend/device.hpp"
#include "runtime/distributed/binding.hpp"
#include "runtime/distributed/move_batch.hpp"

namespace flashjit::distributed::detail {

/// What a rank launches kernels with.
struct Launcher {
  const Executable& executable;
  const RowOperations& rows;
  void* workspace;  ///< the executable's
  Stream stream;
};

/// Launches the moves and computes of one call.
class StepKernels {
 public:
  StepKernels(const StepKernels&) = delete;
  StepKernels& operator=(const StepKernels&) = delete;
  virtual ~StepKernels() = default;

  [[nodiscard]] const Binding& binding() const { return binding_; }
  /// What comes before the first step.
  virtual void prepare() const {}
  void launch(const Step& step) const;
  /// The most that any of the call's kernels needs.
  [[nodiscard]] virtual std::size_t workspace_bytes() const = 0;

 protected:
  StepKernels(const Problem& problem, const RankProgram& program, const Binding& binding,
              const Launcher& launcher)
      : size_(problem.dimensions),
        survey_(problem.visibility.survey.get()),
        band_(problem.visibility.diagonals),
        program_(program),
        binding_(binding),
        launcher_(launcher) {}

  virtual void move_results(const Move& move, MoveBatch& batch) const = 0;
  virtual void compute(const Compute& compute) const = 0;

  /// Copies, adds or zeroes each tensor of the payload. A raw dq that it finishes gets `scale`.
  void move_fields(const Move& move, MoveBatch& batch, float scale = 1) const;
  [[nodiscard]] RowExtents extents(const Region& region, int width) const {
    return {size_.batch, region.tokens.size(), region.heads.size(), width};
  }
  [[nodiscard]] fj::LseRows log_sum_exps(Payload payload, const Region& region, Place place) const {
    return {binding_.rows(payload, TensorName::lse, region, place),
            binding_.rows(payload, TensorName::residual, region, place)};
  }
  /// Narrows a call on the rank's own tensors to a block, and points it at the block's inputs.
  template <class Call>
  void aim(Call& call, const Compute& compute) const;

  const Dimensions& size_;
  const Survey* survey_;  ///< may be null
  Extent band_;           ///< of kv - q
  const RankProgram& program_;
  Binding binding_;
  Launcher launcher_;
};

class ForwardKernels final : public StepKernels {
 public:
  ForwardKernels(const Problem& problem, const RankProgram& program, const ForwardCall& call,
                 void* buffers, const Launcher& launcher);

  [[nodiscard]] std::size_t workspace_bytes() const override;

 private:
  void move_results(const Move& move, MoveBatch& batch) const override;
  void compute(const Compute& compute) const override;
  [[nodiscard]] ForwardCall call_for(const Compute& compute) const;
  [[nodiscard]] std::pair<fj::Rows, fj::LseRows> partial(const Region& region, Place place) const;
  [[nodiscard]] std::pair<fj::Rows, fj::LseRows> earlier(const Region& region,
                                                         const Output& output) const;
  [[nodiscard]] fj::PerHead sinks_for(const Output& output) const;

  ForwardCall call_;
};

class BackwardKernels final : public StepKernels {
 public:
  BackwardKernels(const Problem& problem, const RankProgram& program, const BackwardCall& call,
                  void* buffers, const Launcher& launcher);

  void prepare() const override;
  [[nodiscard]] std::size_t workspace_bytes() const override;

 private:
  void move_results(const Move& move, MoveBatch& batch) const override {
    move_fields(move, batch, call_.problem.scale);
  }
  void compute(const Compute& compute) const override;
  [[nodiscard]] BackwardCall call_for(const Compute& compute) const;
  [[nodiscard]] BackwardCall call_for_sinks(Extent tokens) const;
  [[nodiscard]] BackwardCall with_delta() const;
  /// Points a call at all that the backward pass adds for `queries`.
  void aim_gradients(BackwardCall& call, const Region& queries, Place source, Place dq) const;

  BackwardCall call_;
  std::vector<Extent> own_queries_;
};

/// Sets `count` fp32 numbers to zero or, with a contiguous `source`, copies or adds that.
void move_numbers(const RowOperations& rows, float* source, float* target, fj::i64 target_stride,
                  std::int64_t count, bool add, Stream stream);

}  // namespace flashjit::distributed::detail
