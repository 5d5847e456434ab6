#pragma once

#include <optional>
#include <span>
#include <string>
#include <vector>

#include "flashjit/variant.hpp"
#include "generator/analysis/axis.hpp"

namespace flashjit::detail {

/// The part of a mask that is known in closed form: a pair can be visible only if q, kv and the
/// diagonal kv - q all lie within these limits, both ends included. Each limit is an integer that
/// depends on neither q nor kv, and lies within +-kUnbounded; an open side is that constant.
struct Band {
  static constexpr int kUnbounded = 1 << 29;
  Expr q_min = -kUnbounded;
  Expr q_max = kUnbounded;
  Expr kv_min = -kUnbounded;
  Expr kv_max = kUnbounded;
  Expr diagonal_min = -kUnbounded;
  Expr diagonal_max = kUnbounded;
};

/// A sub-expression of the mask that reads an input, or that intervals would bound poorly. A back
/// end finds its least and greatest value on each tile before attention starts. It varies along
/// both axes only for a dense tensor. Truth values count as the integers 0 and 1; a NaN anywhere
/// makes both bounds NaN.
struct Summary {
  Expr value;
  Axis axis = Axis::none;
  bool per_batch = false;  ///< also true if it reads a length or a start
  bool per_head = false;
};

/// mask == (inside `band`) && `residual`.
struct TileAnalysis {
  Band band;
  Expr residual = true;
  /// Over Variable::q_first to kv_last. False only if `residual` is false on the whole tile.
  Expr maybe_visible = true;
  /// True only if `residual` is true on the whole tile.
  Expr all_visible = true;
  std::vector<Summary> summaries;
  /// The residual is no part of the mask: the score function itself hides where it is false.
  bool only_skips = false;
};

/// One read of an input by the score function: d(new score) / d(that element).
struct LoadDerivative {
  int input = 0;  ///< the place in Analysis::inputs
  Expr load;      ///< an Op::load, whose operands are the element's indices
  Expr factor;
};

struct Derivative {
  Expr by_score = 1.0;
  std::vector<LoadDerivative> by_loads;
};

/// All that the back ends need to know about a variant.
struct Analysis {
  Variant variant;
  std::vector<Input> inputs;    ///< in the order of Bindings::inputs
  std::vector<Scalar> scalars;  ///< in the order of Bindings::scalars
  TileAnalysis tiles;
  std::optional<Derivative> derivative;  ///< if the backward pass was asked for
  std::vector<int> gradient_inputs;      ///< places in `inputs`, in the order asked for

  [[nodiscard]] bool has_score_function() const;
  [[nodiscard]] bool has_residual() const;
  /// False if the mask is the constant `true`.
  [[nodiscard]] bool has_mask() const;
  /// The band hides the keys that lie far before a query.
  [[nodiscard]] bool has_window() const;
  [[nodiscard]] bool has_lists() const;
  /// Each query has a list of its own, whose keys the GPU's kernels gather.
  [[nodiscard]] bool gathers_keys() const;
  /// The place in `inputs` or `scalars` of the one with this name, which must exist.
  [[nodiscard]] int input_index(const std::string& name) const;
  [[nodiscard]] int scalar_index(const std::string& name) const;
};

/// Refuses, by name, a gradient that is asked for and does not exist.
Analysis analyse(const Variant& variant, bool backward, std::span<const std::string> gradients);

/// `analysis.tiles` with verdicts that scan whatever they read, for a pass that cannot afford to
/// compute summaries first.
TileAnalysis analyse_tiles_without_summaries(const Analysis& analysis);

}  // namespace flashjit::detail
