#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <vector>

#include "flashjit/arguments.hpp"
#include "generator/expr/node.hpp"

namespace flashjit::detail::reference {

/// The variables that are the same for all keys of one query.
struct Query {
  std::int64_t batch = 0, head = 0, q = 0, q_len = 0, kv_len = 0, q_start = 0, kv_start = 0;
};

/// A value for each key, or a single one that stands for all.
template <class T>
struct Column {
  std::vector<T> values;

  T operator[](std::size_t i) const { return values[values.size() == 1 ? 0 : i]; }
};

/// Interprets an expression for one query and many keys. Not thread-safe.
class Evaluator {
 public:
  /// One node and its latest values.
  struct Step {
    const Node* node = nullptr;
    std::vector<const Step*> operands;
    Tensor input;         ///< a load's
    bool varies = false;  ///< from key to key
    bool uses_score = false;
    bool single = false;            ///< its reals are rounded to their type
    Column<std::int64_t> integers;  ///< also truth values
    Column<double> reals;
    Column<std::int64_t> places;  ///< which elements a load read, counted last axis fastest
    Column<double> tangents;      ///< the other half of the dual numbers; empty means 0
    Column<double> variances;
  };

  /// Reals are float64, except with `single` and where they decide something discrete.
  Evaluator(const Expr& expr, std::span<const InputBinding> inputs,
            std::span<const ScalarBinding> scalars, bool single);
  Evaluator(const Evaluator&) = delete;
  Evaluator& operator=(const Evaluator&) = delete;

  /// Returns the root. A mask needs no `scores`.
  const Step& evaluate(const Query& query, std::span<const std::int64_t> keys,
                       std::span<const double> scores = {});

  /// The derivative of the latest result by the value of one step; null gives 0.
  const Column<double>& derivative(const Step* by);
  /// The variance of the latest result, from that of each score and from the relative variances
  /// that tanh and every other operation add. It takes no account of jumps.
  const Column<double>& variance(std::span<const double> of_scores, double of_operations,
                                 double of_tanh);
  /// False if the result or its slope may jump as the score changes.
  [[nodiscard]] bool is_smooth() const;
  [[nodiscard]] bool is_identity() const { return steps_.size() == 1 && score() != nullptr; }
  /// The step that reads `score`, or null.
  [[nodiscard]] const Step* score() const;
  [[nodiscard]] std::vector<const Step*> loads_of(const std::string& input) const;

 private:
  void mark_single_precision();

  Expr expr_;
  std::vector<Step> steps_;  // operands first
  std::size_t num_keys_ = 0;
};

}  // namespace flashjit::detail::reference
