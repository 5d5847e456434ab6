#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "tests/support/device.hpp"
#include "tests/support/operands.hpp"

namespace flashjit::test {

/// How q, k, v, out and their gradients lie in memory.
enum class Memory : std::uint8_t {
  contiguous,
  padded,          ///< with poisoned gaps after each vector, and along the rows and the heads
  projection,      ///< q, k and v are views of one tensor, and so are dq, dk and dv
  column_major_v,  ///< V's keys are neighbours
};

struct Description {
  std::int64_t batch = 1;  ///< ignored with `thd`
  std::int64_t heads = 1;
  std::int64_t kv_heads = 0;  ///< 0: as `heads`
  std::int64_t seq_q = -1;    ///< with `thd` all rows; by default those of cu_seqlens_q
  std::int64_t seq_k = -1;    ///< by default those of cu_seqlens_k, else as `seq_q`
  std::vector<int> cu_seqlens_q{};
  std::vector<int> cu_seqlens_k{};  ///< by default as cu_seqlens_q
  bool backward = true;
  bool dlse = false;
  bool fp32_results = false;  ///< out, dq, dk and dv
  Memory memory = Memory::contiguous;
  std::uint64_t seed = 1;
};

/// Attention on seeded normal data, which is the same in every layout. Results, workspaces, gaps
/// and packed rows outside every sequence are poisoned, and every buffer lies between guards.
/// Change the arrays, then call `verify`; failures are reported through doctest.
class Problem : public Operands {
 public:
  Problem(const Variant& variant, const Description& description,
          const Engine& engine = test::engine());

  /// Asks for the gradient of a bound input.
  void differentiate(const std::string& name, DType dtype = fp32);

  /// Gives the variant's lists `width` places each; see `draw_list`.
  void draw_lists(std::int64_t groups, std::int64_t width, bool counted = false);
  /// Uploads, and from now on the calls pass the result. `missing_bytes` are withheld from it.
  void prepare_mask(std::size_t missing_bytes = 0);

  /// Runs every pass and judges every result by the accuracy rule.
  void verify();
  /// Each poisons its results, uploads everything, launches and collects.
  void forward();
  void backward();

  // The steps of those, for tests that make calls of their own.
  [[nodiscard]] ForwardArguments forward_arguments(Side side = Side::device) const;
  [[nodiscard]] BackwardArguments backward_arguments(Side side = Side::device) const;
  /// With a poisoned workspace of just the size that the call asks for; waits for the end.
  void launch(const ForwardArguments& arguments);
  void launch(const BackwardArguments& arguments);
  /// By default on all cores.
  [[nodiscard]] check::Reference reference(int threads = 0) const;

  /// By the reference's names: the gradients; those and the outputs.
  [[nodiscard]] std::map<std::string, Array> gradients() const;
  [[nodiscard]] std::map<std::string, Array> results() const override;

  /// Axes of q and its kin; in the log-sum-exp, rows are the last axis and heads the one before.
  [[nodiscard]] int row_axis() const;
  [[nodiscard]] int head_axis() const;
  /// q or one of its kin with rows before heads, whatever the layout.
  [[nodiscard]] Array by_row(const Array& array) const;

  const Description description;  ///< with its defaults filled in
  Array dout, dlse, dropout_seed, cu_seqlens_k;
  Array full_indices, full_counts;
  PreparedMask prepared_mask;
  Array dq, dk, dv, dsinks;
  std::map<std::string, Array> dinputs;

 private:
  [[nodiscard]] Array vectors(DType dtype, std::int64_t rows, std::int64_t heads,
                              std::int64_t width) const;
  void allocate_qkv(std::optional<DType> dtype, Array& queries, Array& keys, Array& values) const;
  void fill_data();
  void pack();
  [[nodiscard]] Array column_major(const Array& values) const;
  [[nodiscard]] std::map<std::string, Array> own_arrays() const override;
  [[nodiscard]] Shape planned_shape() const override;
  template <class Arguments>
  [[nodiscard]] Arguments shared_arguments(Side side) const;
  [[nodiscard]] std::int64_t listable_blocks(std::int64_t row) const;

  std::optional<GuardedBuffer> mask_memory_;
};

/// The running sums of `lengths`, from 0.
std::vector<int> cumulative(const std::vector<int>& lengths);

}  // namespace flashjit::test
