#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <optional>
#include <random>
#include <string>
#include <vector>

#include "flashjit/check.hpp"
#include "flashjit/engine.hpp"
#include "tests/support/array.hpp"

namespace flashjit::test {

enum class Side : std::uint8_t { host, device };

Tensor on(Side side, const Array& array);
std::vector<InputBinding> bindings(Side side, const std::map<std::string, Array>& arrays);

/// What the test problems of all passes have: a plan, and guarded arrays to run it on.
class Operands {
 public:
  Operands(const Operands&) = delete;
  Operands& operator=(const Operands&) = delete;
  virtual ~Operands() = default;

  /// Binds one of the variant's inputs to a new array of its type, holding normal values.
  Array& input(const std::string& name, const Extents& shape);
  /// From now on the calls pass `lse_residual`.
  void keep_residuals() { lse_residual = {engine, fp32, lse.shape()}; }
  /// Changing them plans anew.
  PlanOptions& options();
  const Plan& plan();

  void upload() const;
  /// Fetches `written`, and checks that no other byte of the problem has changed.
  void collect(const std::map<std::string, Array>& written) const;
  /// Judges the results as the host now holds them.
  void check_results(const check::Reference& reference) const;
  /// What the forward pass or decoding gives, by the reference's names.
  [[nodiscard]] std::map<std::string, Array> outputs() const;
  /// All that the passes write, by the reference's names.
  [[nodiscard]] virtual std::map<std::string, Array> results() const = 0;

  const Engine& engine;
  const Variant variant;
  Array q, k, v, out, lse, sinks, cu_seqlens_q;
  Array max_score;                        ///< if the variant has it
  Array lse_residual;                     ///< stays on the device
  Array q_descale, k_descale, v_descale;  ///< each fp8 tensor has one
  Array indices, counts;                  ///< of the lists
  std::map<std::string, Array> inputs;
  std::vector<ScalarBinding> scalars;
  std::optional<double> scale;

 protected:
  Operands(Variant variant, const Engine& engine, std::uint64_t seed);

  /// They differ from sequence to sequence, by its entry in `ids` if any, and from head to head.
  void make_descales(std::int64_t sequences, std::int64_t kv_heads,
                     const std::vector<int>& ids = {});
  [[nodiscard]] Descales descales(Side side) const;
  /// Gives `shape` lists of `width` places: unsorted, with padding and repeats, and some empty.
  /// `blocks_at` says how many there are to choose from. With `counted`, it also fills `lengths`,
  /// and what lies beyond those is out of range.
  void draw_list(Array& list, Array& lengths, const Extents& shape, std::int64_t width,
                 bool counted, std::mt19937_64& random,
                 const std::function<std::int64_t(const Extents&)>& blocks_at) const;

 private:
  [[nodiscard]] virtual Shape planned_shape() const = 0;
  /// Those that are neither results nor members of this class.
  [[nodiscard]] virtual std::map<std::string, Array> own_arrays() const = 0;
  [[nodiscard]] std::map<std::string, Array> arrays() const;

  std::uint64_t seed_;
  PlanOptions options_;
  std::optional<Plan> plan_;
};

}  // namespace flashjit::test
