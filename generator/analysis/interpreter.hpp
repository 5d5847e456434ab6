#pragma once

#include <cstddef>
#include <cstdint>
#include <map>
#include <span>
#include <utility>
#include <vector>

#include "flashjit/explain.hpp"
#include "generator/analysis/analysis.hpp"
#include "generator/expr/node.hpp"
#include "generator/expr/value.hpp"
#include "templates/common/problem.cuh"

/// Expressions and verdicts on the host. Objects hold scratch space: give each thread its own copy.
namespace flashjit::detail {

/// The inputs must lie in host memory.
using HostBindings = fj::BindingsFor<fj::kMaxInputs>;

/// One head of one sequence: what stays fixed while q and kv vary.
struct Sequence {
  int batch = 0;
  int head = 0;
  int q_len = 0;
  int kv_len = 0;
  int q_start = 0;
  int kv_start = 0;
};

/// Positions within a sequence, both ends included. It may have any size but must not be empty.
struct Box {
  int q_first = 0;
  int q_last = 0;
  int kv_first = 0;
  int kv_last = 0;

  bool operator==(const Box&) const = default;
};

/// The least and the greatest of some values. A NaN among them makes both NaN.
struct ValueBounds {
  Value min;
  Value max;

  static ValueBounds of(const Value& value) { return {value, value}; }
  void include(const Value& value);
};

/// The values of the leaves. Only those that the expressions use need to be set.
struct Environment {
  const HostBindings* bindings = nullptr;
  Sequence sequence{};
  int q = 0;
  int kv = 0;
  float score = 0;
  Box box{};
  std::span<const ValueBounds> summaries{};
};

/// Some expressions, flattened into a list of steps.
class Interpreter {
 public:
  Interpreter(const Analysis& analysis, std::span<const Expr> roots);

  /// The value of each root, valid until the next call.
  std::span<const Value> run(const Environment& environment);

 private:
  struct Step {
    Expr expr;
    int binding = 0;  ///< the place of its input or scalar
    std::vector<std::size_t> operands;
  };
  static Value evaluate(const Step& step, std::span<const Value> operands,
                        const Environment& environment);

  std::vector<Step> steps_;
  std::vector<std::size_t> roots_;
  std::vector<Value> values_;
  std::vector<Value> results_;
};

/// A Band, evaluated for one sequence.
struct BandLimits {
  int q_min, q_max, kv_min, kv_max, diagonal_min, diagonal_max;

  /// Exact: `partial` means that the box has pairs both inside and outside.
  [[nodiscard]] Verdict classify(const Box& box) const;
};

/// Gives the verdicts that a kernel would reach from the band, the summaries and the residual.
class TileClassifier {
 public:
  explicit TileClassifier(const Analysis& analysis);

  /// Comes before the other calls. `bindings` must stay alive and unchanged while they are made.
  void start(const HostBindings& bindings, const Sequence& sequence);
  [[nodiscard]] const BandLimits& band() const { return limits_; }
  /// A summary along one axis is computed once for each span of that axis, and then remembered.
  Verdict classify(const Box& box);

 private:
  struct Summariser {
    Summary summary;
    Interpreter interpreter;
    std::map<std::pair<int, int>, ValueBounds> known;
  };
  ValueBounds summarise(Summariser& summariser, const Box& box) const;

  Interpreter band_;
  Interpreter verdict_;
  std::vector<Summariser> summarisers_;
  std::vector<ValueBounds> bounds_;
  Environment environment_;
  BandLimits limits_{};
};

/// Gives verdicts that hold for every batch entry and head, whatever the inputs contain.
class ConservativeClassifier {
 public:
  /// Reads and copies only the scalars of `scalars`. With null the verdicts hold for any scalars.
  explicit ConservativeClassifier(const Analysis& analysis, const HostBindings* scalars = nullptr);

  /// Uses the lengths and the starts of `sequence`, not its batch index and head.
  Verdict classify(const Sequence& sequence, const Box& box);

 private:
  Interpreter verdict_;
  HostBindings bindings_{};
};

}  // namespace flashjit::detail
