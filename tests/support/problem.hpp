#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "flashjit/check.hpp"
#include "flashjit/engine.hpp"
#include "tests/support/array.hpp"
#include "tests/support/device.hpp"

namespace flashjit::test {

/// How q, k, v, out and their gradients lie in memory.
enum class Memory : std::uint8_t {
  contiguous,
  padded,      ///< with poisoned gaps after each vector, and along the rows and the heads
  projection,  ///< q, k and v are views of one tensor, and so are dq, dk and dv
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

enum class Side : std::uint8_t { host, device };

/// Attention on seeded normal data, which is the same in every layout. Results, workspaces, gaps
/// and packed rows outside every sequence are poisoned, and every buffer lies between guards.
/// Change the arrays, then call `verify`; failures are reported through doctest.
class Problem {
 public:
  Problem(const Variant& variant, const Description& description,
          const Engine& engine = test::engine());

  /// Binds one of the variant's inputs to a new array of its type, holding normal values.
  Array& input(const std::string& name, const Extents& shape);
  /// Asks for the gradient of a bound input.
  void differentiate(const std::string& name);
  /// Changing them plans anew.
  PlanOptions& options();

  /// Runs every pass and judges every result by the accuracy rule.
  void verify();
  /// Each poisons its results, uploads everything, launches and collects.
  void forward();
  void backward();

  // The steps of those, for tests that make calls of their own.
  const Plan& plan();
  [[nodiscard]] ForwardArguments forward_arguments(Side side = Side::device) const;
  [[nodiscard]] BackwardArguments backward_arguments(Side side = Side::device) const;
  void upload() const;
  /// With a poisoned workspace of just the size that the call asks for; waits for the end.
  void launch(const ForwardArguments& arguments);
  void launch(const BackwardArguments& arguments);
  /// Fetches `written`, and checks that no other byte of the problem has changed.
  void collect(const std::map<std::string, Array>& written) const;
  [[nodiscard]] check::Reference reference() const;
  /// Judges the results as the host now holds them.
  void check_results(const check::Reference& reference) const;

  /// By the reference's names: out and lse; the gradients; both.
  [[nodiscard]] std::map<std::string, Array> outputs() const;
  [[nodiscard]] std::map<std::string, Array> gradients() const;
  [[nodiscard]] std::map<std::string, Array> results() const;

  /// Axes of q and its kin; in the log-sum-exp, rows are the last axis and heads the one before.
  [[nodiscard]] int row_axis() const;
  [[nodiscard]] int head_axis() const;
  /// q or one of its kin with rows before heads, whatever the layout.
  [[nodiscard]] Array by_row(const Array& array) const;

  const Engine& engine;
  const Variant variant;
  const Description description;  ///< with its defaults filled in
  Array q, k, v, dout, dlse, sinks, dropout_seed, cu_seqlens_q, cu_seqlens_k;
  Array out, lse, dq, dk, dv, dsinks;
  std::map<std::string, Array> inputs, dinputs;
  std::vector<ScalarBinding> scalars;
  std::optional<double> scale;

 private:
  [[nodiscard]] Array vectors(DType dtype, std::int64_t rows, std::int64_t heads,
                              std::int64_t width) const;
  void allocate_qkv(DType dtype, Array& queries, Array& keys, Array& values) const;
  void fill_data();
  void pack();
  [[nodiscard]] std::map<std::string, Array> arrays() const;
  template <class Arguments>
  [[nodiscard]] Arguments shared_arguments(Side side) const;

  PlanOptions options_;
  std::optional<Plan> plan_;
};

/// The running sums of `lengths`, from 0.
std::vector<int> cumulative(const std::vector<int>& lengths);

}  // namespace flashjit::test
