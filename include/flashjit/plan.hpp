#pragma once

#include <cstddef>
#include <cstdint>
#include <map>
#include <memory>
#include <string>
#include <vector>

#include "flashjit/arguments.hpp"
#include "flashjit/variant.hpp"

namespace flashjit {

namespace detail {
struct Internals;
struct PlanState;
}  // namespace detail

/// The largest problem that a plan is meant for. It picks the tile sizes and sizes the workspace.
struct Shape {
  std::int64_t batch = 1;  ///< with `thd`: sequences
  std::int64_t heads = 1;
  std::int64_t kv_heads = 0;  ///< 0: as `heads`
  std::int64_t seq_q = 0;     ///< with `thd`: tokens in all sequences together
  std::int64_t seq_k = 0;     ///< 0: as `seq_q`
};

enum class BackwardForm : std::uint8_t {
  automatic,
  fused,  ///< one kernel, parallel over keys, that sums dQ in fp32
  split,  ///< one kernel for dK and dV and one for dQ, with no atomics
};

enum class Kernels : std::uint8_t {
  automatic,  ///< the fastest that the GPU can run
  portable,   ///< those for sm_80 and later, on Hopper too; FLASHJIT_KERNELS=portable does the same
};

/// Asks for the gradient of one of the score function's floating-point inputs.
struct InputGradient {
  std::string name;
  std::int64_t max_elements = 0;  ///< sizes Plan::workspace_bytes(), unless it is summed in place
};

struct PlanOptions {
  bool forward = true;
  bool backward = false;
  BackwardForm backward_form = BackwardForm::automatic;
  bool deterministic = false;  ///< gradients are bit-identical from run to run
  std::vector<InputGradient> input_gradients{};
  int sm_margin = 0;  ///< multiprocessors left free for other work, such as communication
  /// Overrides of the chosen configuration, by the names that `flashjit explain` prints.
  std::map<std::string, int> config{};
  /// Plans Plan::decode, for which Shape::seq_k is the most keys that one request can have.
  bool decode = false;
  int num_splits = 0;  ///< the blocks that share a request's keys, up to 256; 0: automatic
  bool batch_invariant = false;  ///< a decoded request's bits depend on nothing but the request
  Kernels kernels = Kernels::automatic;
  bool allow_tf32 = false;  ///< fp32 operands may be rounded to 10 bits of mantissa, for speed
};

/// A variant compiled and loaded on one device. Calls only launch: they do not allocate, compile
/// or synchronise, so a CUDA graph can capture them. Copies share state; all is thread-safe.
/// A wrong length, index or cu_seqlens is refused at once on the CPU, and on a GPU by a later call:
/// see Engine::check_faults.
class FLASHJIT_API Plan {
 public:
  void forward(const ForwardArguments& arguments, Workspace workspace, Stream stream = {}) const;
  void backward(const BackwardArguments& arguments, Workspace workspace, Stream stream = {}) const;
  void decode(const DecodeArguments& arguments, Workspace workspace, Stream stream = {}) const;

  /// Does once the work on a mask that each call would do. The result serves both passes of any
  /// plan with this mask, on calls with the same lengths and the same bindings for it, while
  /// `memory` and the mask's inputs stay unchanged. Of `arguments`, the results may be left out.
  [[nodiscard]] PreparedMask prepare_mask(const ForwardArguments& arguments, Workspace memory,
                                          Stream stream = {}) const;
  /// The memory that `prepare_mask` wants.
  [[nodiscard]] std::size_t mask_bytes(const ForwardArguments& arguments) const;

  /// The checking mode, for use before `decode`. Waits for `stream`, reads the lengths and indices
  /// from the device, and throws InvalidArgument for a wrong one, for two appends to one row, or
  /// for an append onto a row that a request reads as an earlier one.
  void check_cache(const DecodeArguments& arguments, Stream stream = {}) const;

  /// Enough for every call within the planned shape.
  [[nodiscard]] std::size_t workspace_bytes() const;
  /// Enough for this call, which may exceed the planned shape.
  [[nodiscard]] std::size_t workspace_bytes(const ForwardArguments& arguments) const;
  [[nodiscard]] std::size_t workspace_bytes(const BackwardArguments& arguments) const;
  [[nodiscard]] std::size_t workspace_bytes(const DecodeArguments& arguments) const;

  [[nodiscard]] const Variant& variant() const;

 private:
  friend struct detail::Internals;
  explicit Plan(std::shared_ptr<const detail::PlanState> state);

  std::shared_ptr<const detail::PlanState> state_;
};

}  // namespace flashjit
