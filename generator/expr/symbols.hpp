#pragma once

#include <cstddef>
#include <span>
#include <string_view>
#include <vector>

#include "flashjit/expr.hpp"

namespace flashjit::detail {

/// The limits on a user's mask or score function.
constexpr std::size_t kMaxExpressionNodes = 4096;
constexpr std::size_t kMaxExpressionDepth = 1024;
/// The limit on a derivative, and on all that a text makes on the way to its result.
constexpr std::size_t kMaxDerivedNodes = 65536;

/// `what` is "the mask" or the like.
void check_size(const Expr& expr, std::string_view what);

/// Inputs and scalars by name, each name once, in the order of their arrival.
class Symbols {
 public:
  /// Refuses a second meaning for a name.
  void add(const Input& input);
  void add(const Scalar& scalar);
  void add(const Symbols& others);
  void add_those_in(const Expr& expr);
  void remove(std::string_view name);

  [[nodiscard]] const Input* find_input(std::string_view name) const;
  [[nodiscard]] const Scalar* find_scalar(std::string_view name) const;
  [[nodiscard]] const std::vector<Input>& inputs() const { return inputs_; }
  [[nodiscard]] const std::vector<Scalar>& scalars() const { return scalars_; }

 private:
  std::vector<Input> inputs_;
  std::vector<Scalar> scalars_;
};

}  // namespace flashjit::detail
