#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "generator/analysis/analysis.hpp"

namespace flashjit::detail {

/// Device code that computes some expressions.
struct Statements {
  std::string text;                 ///< one `const` temporary for each node, a line each
  std::vector<std::string> values;  ///< the temporary or literal that holds each root
};

enum class Rounding : std::uint8_t {
  by_use,       ///< floats take the fast forms, unless they decide something
  exact,        ///< the roots will decide something
  as_in_score,  ///< what the score function has is rounded as there, and `score` is `product *
                ///< scale`
};

/// The code expects in scope, as far as the roots use them:
///  - `at`, a Context (templates/common/expression.cuh);
///  - `float score`, and the `int`s `q`, `kv`, `q_first`, `q_last`, `kv_first`, `kv_last`;
///  - `summary_<n>`, a Bounds<holding_type(analysis.tiles.summaries[n].value)>.
/// Inputs and scalars appear by number, so no text of the user's reaches the source.
/// Where the first root is the score function, it has the same bits whatever other roots follow.
/// Value i of `read_already` is not found again, but taken from `reads.value_<i>`.
Statements emit_statements(const Analysis& analysis, std::span<const Expr> roots,
                           std::span<const Expr> read_already = {},
                           Rounding rounding = Rounding::by_use);

/// A static member function that computes `statements` and returns `result`.
std::string emit_function(std::string_view signature, std::string_view statements,
                          std::string_view result);

/// An `i64` expression: the number of the element that `load` reads, in a contiguous tensor of its
/// input's shape. `index_values` are what emit_statements gave for the load's operands.
std::string emit_gradient_offset(const Analysis& analysis, const Expr& load,
                                 std::span<const std::string> index_values);

/// The same for the element's offset in the input itself.
std::string emit_input_offset(const Analysis& analysis, const Expr& load,
                              std::span<const std::string> index_values);

/// The load's type in templates/common/expression.cuh's `storage`.
std::string_view storage_name(const Expr& load);

/// `int`, `i64`, `float` or `double`: what holds every value of the expression.
std::string_view holding_type(const Expr& value);

}  // namespace flashjit::detail
